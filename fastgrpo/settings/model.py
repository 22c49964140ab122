"""Which model a command loads, and the adapter that it puts on it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from fastgrpo.data import demo
from fastgrpo.settings.declaring import Trait, option


@dataclass
class LoadingSettings:
    """The settings of every command that loads a model."""

    load_in_4bit: Annotated[bool | None, Trait.CARD] = option(
        None, "Load the base model in 4 bits (default: as saved, or else for training on a GPU)."
    )
    dtype: str | None = option(
        None, "float32, float16 or bfloat16. By default it is chosen for the device."
    )
    trust_remote_code: Annotated[bool, Trait.NOT_KEPT] = option(
        False, "Run the Python code that comes with the model."
    )
    allow_pickle: Annotated[bool, Trait.NOT_KEPT] = option(
        False, "Load weights from a .bin file, which can run code."
    )


@dataclass
class ModelSettings(LoadingSettings):
    model: Annotated[str, Trait.PATH] = option(
        demo.MODEL, "A Hub name or a folder, with a model or an adapter."
    )
    revision: str | None = option(None, "A branch, a tag or a commit of that Hub model.")
    max_seq_length: Annotated[int, Field(ge=2), Trait.EVAL | Trait.CHAT] = option(
        2048, "The most tokens in a prompt and its completion together."
    )
    engine: Literal["auto", "builtin", "vllm"] = option(
        "auto", "builtin, vllm, or auto: the built-in engine, unless --fast-inference is given."
    )
    fast_inference: bool = option(False, "With --engine auto, sample with vLLM if it works.")
    gpu_memory_utilization: Annotated[float | None, Field(gt=0, le=1)] = option(
        None, "The share of the GPU that the KV cache may fill up to."
    )
    offload: bool = option(
        False, "Always offload activations to the CPU, not only when GPU memory is short."
    )
    offload_embedding: bool = option(
        False, "Keep the input embeddings in the CPU's memory, unless they are tied."
    )
    full_finetuning: bool = option(False, "Train all weights instead of an adapter.")
    lora_rank: Annotated[int, Field(ge=1), Trait.CARD] = option(16, "The rank of a new adapter.")
    lora_alpha: float = option(16, "The adapter is scaled by alpha / rank.")
    finetune_vision_layers: bool = option(False, "Put a new adapter on the vision tower too.")
    finetune_experts: bool = option(False, "Put a new adapter on a mixture's experts too.")
