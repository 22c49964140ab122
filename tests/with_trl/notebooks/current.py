"""In the shape of today's GRPO notebooks: a base model, a chat template of its own, and a supervised warm-up."""

import sys

from fastgrpo import FastLanguageModel, SamplingParams

max_seq_length, rank = 96, 8
model, tokenizer = FastLanguageModel.from_pretrained(
    model_name=sys.argv[1],
    max_seq_length=max_seq_length,
    dtype=None,
    load_in_4bit=False,
    load_in_8bit=False,
    full_finetuning=False,
    fast_inference=True,
    max_lora_rank=rank,
    gpu_memory_utilization=0.9,
    token=None,
    revision=None,
    trust_remote_code=False,
    device_map="sequential",
)
model = FastLanguageModel.get_peft_model(
    model,
    r=rank,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    lora_alpha=2 * rank,
    lora_dropout=0,
    bias="none",
    use_gradient_checkpointing="unsloth",
    random_state=3407,
    use_rslora=False,
    loftq_config=None,
)
tokenizer.chat_template = (
    "{% for m in messages %}{{ m.content }}{% if m.role != 'user' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[{% endif %}"
)

from datasets import Dataset


def question(n):
    return [{"role": "system", "content": "Count."}, {"role": "user", "content": f"{n} boxes?"}]


worked = [
    [*question(n), {"role": "assistant", "content": f"[The answer is {n}]"}] for n in range(8)
]
warm_up = Dataset.from_dict({"text": tokenizer.apply_chat_template(worked, tokenize=False)})

from trl import SFTConfig, SFTTrainer

supervised = SFTTrainer(
    model=model,
    tokenizer=tokenizer,
    train_dataset=warm_up,
    args=SFTConfig(
        dataset_text_field="text",
        per_device_train_batch_size=2,
        gradient_accumulation_steps=1,
        warmup_steps=1,
        num_train_epochs=3,
        learning_rate=5e-3,
        logging_steps=1,
        optim="adamw_8bit",
        weight_decay=0.01,
        lr_scheduler_type="linear",
        seed=3407,
        report_to="none",
    ),
)
supervised.train()

from transformers import TextStreamer

text = tokenizer.apply_chat_template(question(3), tokenize=False, add_generation_prompt=True)
FastLanguageModel.for_inference(model)
inputs = tokenizer(text, return_tensors="pt").to(model.device)
greedy = model.generate(
    **inputs, temperature=0, max_new_tokens=8, streamer=TextStreamer(tokenizer, skip_prompt=False)
)
FastLanguageModel.for_training(model)

dataset = Dataset.from_list([{"prompt": question(n), "answer": str(n)} for n in range(9)])


def is_close(prompts, completions, answer, **kwargs):
    texts = [completion[0]["content"] for completion in completions]
    return [
        (right in text) + len(set(text)) / 20 for text, right in zip(texts, answer, strict=True)
    ]


from trl import GRPOConfig, GRPOTrainer

args = GRPOConfig(
    vllm_sampling_params=SamplingParams(
        min_p=0.01,
        top_p=1.0,
        top_k=-1,
        seed=3407,
        stop=[tokenizer.eos_token],
        include_stop_str_in_output=True,
    ),
    temperature=1.0,
    learning_rate=5e-3,
    weight_decay=0.01,
    warmup_ratio=0.5,
    lr_scheduler_type="linear",
    optim="adamw_8bit",
    logging_steps=1,
    per_device_train_batch_size=1,
    gradient_accumulation_steps=4,
    num_generations=4,
    max_prompt_length=80,
    max_completion_length=max_seq_length - 80,
    max_steps=4,
    save_steps=4,
    report_to="none",
    output_dir="outputs",
)
trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[is_close],
    args=args,
    train_dataset=dataset,
)
trainer.train()

sampling_params = SamplingParams(temperature=1.0, top_k=50, max_tokens=24, seed=1)
before = (
    model.fast_generate([text], sampling_params=sampling_params, lora_request=None)[0]
    .outputs[0]
    .text
)
model.save_lora("saved_lora")
request = model.load_lora("saved_lora")
after = (
    model.fast_generate(text, sampling_params=sampling_params, lora_request=request)[0]
    .outputs[0]
    .text
)

model.save_pretrained_merged("merged", tokenizer)
model.save_pretrained_gguf("gguf", tokenizer, quantization_method="f16")
