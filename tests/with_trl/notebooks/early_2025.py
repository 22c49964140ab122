"""In the shape of the GRPO notebooks of early 2025. Its argument is the model."""

import sys

from fastgrpo import FastLanguageModel, PatchFastRL, SamplingParams, is_bfloat16_supported

PatchFastRL("GRPO", FastLanguageModel)

rank = 8
model, tokenizer = FastLanguageModel.from_pretrained(
    model_name=sys.argv[1],
    max_seq_length=96,
    load_in_4bit=True,
    fast_inference=True,
    max_lora_rank=rank,
    gpu_memory_utilization=0.6,
)
model = FastLanguageModel.get_peft_model(
    model,
    r=rank,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
    lora_alpha=rank,
    use_gradient_checkpointing="unsloth",
    random_state=3407,
)

from datasets import Dataset

INSTRUCTION = {"role": "system", "content": "Count the pencils."}
dataset = Dataset.from_list(
    [
        {
            "prompt": [INSTRUCTION, {"role": "user", "content": f"{n} boxes of 3?"}],
            "answer": str(3 * n),
        }
        for n in range(9)
    ]
)


def has_the_answer(prompts, completions, answer, **kwargs):
    return [2.0 * (right in c[0]["content"]) for c, right in zip(completions, answer, strict=True)]


def letters(completions, **kwargs):
    return [sum(map(str.isalpha, c[0]["content"])) / 50 for c in completions]


from trl import GRPOConfig, GRPOTrainer

args = GRPOConfig(
    use_vllm=True,
    learning_rate=5e-3,
    adam_beta1=0.9,
    adam_beta2=0.99,
    weight_decay=0.1,
    warmup_ratio=0.5,
    lr_scheduler_type="cosine",
    optim="paged_adamw_8bit",
    logging_steps=1,
    bf16=is_bfloat16_supported(),
    fp16=not is_bfloat16_supported(),
    per_device_train_batch_size=1,
    gradient_accumulation_steps=1,
    num_generations=6,
    max_prompt_length=64,
    max_completion_length=16,
    max_steps=4,
    save_steps=4,
    max_grad_norm=0.1,
    report_to="none",
    output_dir="outputs",
)
trainer = GRPOTrainer(
    model=model,
    processing_class=tokenizer,
    reward_funcs=[letters, has_the_answer],
    args=args,
    train_dataset=dataset,
)
trainer.train()

text = tokenizer.apply_chat_template(
    [{"role": "user", "content": "Why?"}], tokenize=False, add_generation_prompt=True
)
sampling_params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=24, seed=1)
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

model.save_pretrained_merged("merged", tokenizer, save_method="merged_16bit")
model.save_pretrained_merged("merged_4bit", tokenizer, save_method="merged_4bit_forced")
model.save_pretrained_merged("adapter", tokenizer, save_method="lora")
model.save_pretrained_gguf("gguf", tokenizer)
