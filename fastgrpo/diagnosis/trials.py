"""Two training steps on a tiny random model, in each way that this machine could train."""

import importlib
import string
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import datasets
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from fastgrpo.diagnosis.known_issues import Machine
from fastgrpo.fast_model import FastModel
from fastgrpo.kernels.selfcheck import Verdict
from fastgrpo.policy.precision import asked_dtype

_TOKENS = ["<pad>", "</s>", *string.ascii_lowercase, *string.digits, *" .,:+=?!-*/()[]<>#$%&@^_~|"]
_STEPS = 2


def save_model(folder: str) -> None:
    """Save a tiny random Llama and a tokenizer. The heads are wide enough for vLLM's kernels."""
    config = transformers.LlamaConfig(
        vocab_size=len(_TOKENS),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        initializer_range=0.06,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(_TOKENS)}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    characters.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters,
        pad_token="<pad>",
        eos_token="</s>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)


def unavailable_paths(machine: Machine) -> Iterator[Verdict]:
    """The fast paths whose self-checks will not run."""
    if (machine.capability or 0) < 70 or not machine.versions["triton"]:
        yield Verdict(
            "the Triton kernels", "not needed", "they need Triton and a GPU of sm_70 or newer"
        )
    if not machine.versions["vllm"]:
        yield Verdict("vLLM", "not needed", "it is not installed")


def planned(machine: Machine) -> Iterator[tuple[str, Callable[[str], str], bool]]:
    """Each trial's name, the trial, and whether its failure would stop a user's training."""
    quantised = machine.versions["bitsandbytes"] is not None
    ours = partial(_train, library="fastgrpo", engine="builtin", quantised=quantised)
    theirs = partial(ours, library="trl")
    yield "fastgrpo's trainer", ours, True
    if quantised:
        # Unquantised layers run other code, in PEFT and in fastgrpo, which can fail on its own.
        yield "fastgrpo's trainer on unquantised weights", partial(ours, quantised=False), True
    if machine.versions["trl"]:
        yield "TRL's trainer", theirs, True
        yield "TRL's trainer with use_vllm=True", partial(theirs, use_vllm=True), True
    if machine.versions["vllm"]:  # Last, since it is the likeliest to crash the process.
        yield "fastgrpo's trainer with vLLM", partial(ours, engine="vllm"), False
        if machine.versions["trl"]:  # as a notebook has it, with fast_inference=True
            yield "TRL's trainer with vLLM", partial(theirs, engine="vllm", use_vllm=True), False


def _train(
    folder: str, *, library: str, engine: Any, quantised: bool, use_vllm: bool = False
) -> str:
    model, tokenizer = FastModel.from_pretrained(
        folder, 128, load_in_4bit=quantised, engine=engine, max_lora_rank=8
    )
    model = FastModel.get_peft_model(model, r=8)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    before = [parameter.detach().clone() for parameter in trained]

    def reward(completions: list[str], **_: object) -> list[float]:
        return [float(index % 2) for index in range(len(completions))]

    module = importlib.import_module(library)
    args = module.GRPOConfig(
        output_dir=f"{folder}/output",
        max_steps=_STEPS,
        per_device_train_batch_size=4,
        num_generations=4,
        max_completion_length=8,
        beta=0.04,
        learning_rate=1e-3,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_vllm=use_vllm,
    )
    rows = datasets.Dataset.from_list([{"prompt": f"{number} + 1 ="} for number in range(8)])
    trainer = module.GRPOTrainer(model, reward, args, rows, processing_class=tokenizer)
    scaler = trainer.accelerator.scaler
    if scaler:  # At the default loss scale, both steps would overflow and be skipped.
        scale = min(scaler.get_scale(), 64)
        trainer.accelerator.scaler = torch.amp.GradScaler(
            trainer.args.device.type, init_scale=scale
        )
    trainer.train()

    if not all(parameter.isfinite().all() for parameter in trained):
        raise FloatingPointError("the adapter is no longer finite")
    if all(map(torch.equal, trained, before)):
        raise RuntimeError("the adapter did not change")
    precision = str(asked_dtype(trainer.args) or torch.float32).removeprefix("torch.")
    summary = f"{trainer.state.global_step} steps in {precision}"
    if quantised:
        summary += ", on 4-bit weights"
    return summary
