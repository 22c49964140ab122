"""Rows with images, and their log-probs by plain transformers and the model's own processor."""

import numpy as np
import torch
from PIL import Image

from fastgrpo import FastVisionModel
from tests import tiny
from tests.families import models

QUESTION = [{"role": "user", "content": "What is this?"}]


def noise(seed, size=(40, 24)):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
    )


def load(folder, lora=None, **options):
    options = {"max_seq_length": 512, "load_in_4bit": False, "dtype": torch.float32} | options
    model, processor = FastVisionModel.from_pretrained(folder, **options)
    return tiny.warm_up(FastVisionModel.get_peft_model(model, r=4, **lora or {})), processor


def processed(processor, images, text="What is this?"):
    chat = [
        {
            "role": "user",
            "content": [*({"type": "image"} for _ in images), {"type": "text", "text": text}],
        }
    ]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return processor(
        text=[text],
        images=[images] if images else None,
        add_special_tokens=False,
        return_tensors="pt",
    )


def plain_logprobs(twin, inputs, completion_ids):
    """The completion's tokens count as text."""
    added, length = torch.tensor([completion_ids]), inputs["input_ids"].shape[1]
    tails = {"input_ids": added, "attention_mask": torch.ones_like(added)}
    whole = {
        name: torch.cat([x, tails.get(name, torch.zeros_like(added))], 1)
        if x.shape == (1, length)
        else x
        for name, x in inputs.items()
        if isinstance(x, torch.Tensor)
    }
    return (
        twin(**whole, use_cache=False)
        .logits[0, length - 1 : -1]
        .log_softmax(1)
        .gather(1, added.T)[:, 0]
    )


# Plain transformers cannot score a completion that holds a placeholder, and a random model would write some.
WITHOUT_PLACEHOLDERS = {
    "generation_kwargs": {"suppress_tokens": [models.IMAGE, models.VIDEO, models.AUDIO]}
}


def tower_calls(model):
    """A list that grows by one each time that the vision tower runs."""
    calls, base = [], model.get_base_model()
    base.get_encoder(modality="image").register_forward_pre_hook(
        lambda *_: calls.append(torch.is_grad_enabled())
    )
    return calls
