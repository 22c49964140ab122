"""TRL's features that fastgrpo does not speed up."""

import json

import datasets
import pytest
import torch
import transformers
from PIL import Image

import fastgrpo
from fastgrpo.engine.types import Completion
from fastgrpo.policy import engines
from fastgrpo.policy.policy import Policy
from tests import bpe, tiny
from tests.training.runs import logs, moved
from tests.with_trl.runs import make, need

QUESTIONS = [{"prompt": [{"role": "user", "content": f"Add 2 to {n}."}]} for n in range(4)]


@pytest.fixture
def caller(tmp_path, monkeypatch):
    """A model with Qwen3's chat template. Every other row opens with a call of `add`, and the engine does the rest."""
    need("tools", "environment_factory")
    from trl.chat_template_utils import qwen3_chat_template

    model = tiny.load(
        bpe.save(tmp_path / "model", "qwen3", "qwen", max_position_embeddings=2048),
        max_seq_length=2048,
    )
    tokenizer = Policy.of(model).tokenizer
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = qwen3_chat_template
    call = json.dumps({"name": "add", "arguments": {"a": 2, "b": 3}})
    ids = (*tokenizer.encode(f"<tool_call>\n{call}\n</tool_call>"), tokenizer.eos_token_id)
    generate = engines.generate

    def scripted(policy, prompts, params):
        groups = generate(policy, prompts, params)
        if "</tool_response>" not in tokenizer.decode(prompts[0]):
            groups[::2] = [
                [Completion(0, ids, "", (-5.0,) * len(ids), "stop", None)] for _ in prompts[::2]
            ]
        return groups

    monkeypatch.setattr(engines, "generate", scripted)
    return model, tokenizer


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


class Calculator:
    def reset(self, **_):
        self.total = 0

    def add(self, a: int, b: int) -> int:
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """
        self.total = a + b
        return self.total


@pytest.mark.parametrize("use_vllm", [False, True])
@pytest.mark.parametrize(
    "feature", [{"tools": [add]}, {"environment_factory": Calculator}], ids=["tools", "environment"]
)
def test_tools_and_environments(caller, tmp_path, work, feature, use_vllm):
    model, tokenizer = caller
    turns = []

    def used_the_tool(completions, **_):
        turns.extend(completions)
        return [
            float(any(turn["role"] == "tool" for turn in completion)) for completion in completions
        ]

    arguments = {"processing_class": tokenizer, "reward_funcs": used_the_tool} | feature
    sizes = {"per_device_train_batch_size": 4, "max_completion_length": 200, "max_steps": 1}
    trainer = make(model, tmp_path, QUESTIONS, arguments, use_vllm=use_vllm, **sizes)
    assert moved(trainer).any()
    assert [turn["role"] for turn in turns[0]] == ["assistant", "tool", "assistant"]
    assert turns[0][1]["content"] == "5"
    assert logs(trainer)[0]["tools/call_frequency"] == 0.5
    assert (len(work.rollouts), work.packed_passes) == (2, 1)


def test_images(tmp_path, work, caplog):
    need("top_entropy_quantile")  # which came with them
    image = Image.new("RGB", (16, 16), "red")
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = (
        "{% for m in messages %}{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
    )
    sizes = {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(**sizes),
        tokenizer,
        8,
        "default",
        template,
        num_additional_image_tokens=1,
    )
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**vision, image_size=16, patch_size=8),
        text_config=tiny.config(vocab_size=len(tokenizer)),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    model = transformers.LlavaForConditionalGeneration(config)
    fastgrpo.patch()
    rows = datasets.Dataset.from_list(
        [{"prompt": [{"role": "user", "content": "what?"}], "image": image}] * 4
    )
    never_an_image = {"suppress_tokens": [config.image_token_index]}
    trainer = make(
        model, tmp_path, rows, {"processing_class": processor}, generation_kwargs=never_an_image
    )
    projector = model.model.multi_modal_projector.linear_1.weight
    before = projector.detach().clone()
    trainer.train()
    assert not torch.equal(projector, before)
    assert not work.passes
    assert "TRL's own code runs this trainer, since it is not a plain text model" in caplog.text
