"""Ollama itself reads the Modelfile, and must build the prompt that the model's chat template builds."""

import json
import os
import socket
import subprocess
import time

import pytest
import requests

from fastgrpo.policy.policy import Policy
from fastgrpo.runs.run import Run
from tests import bpe, tiny

TEMPLATE = (
    "{% if messages[0].role != 'system' %}[system] Be {helpful}.<end>\n{% endif %}"
    '{% for m in messages %}<"{{ m.role }}">{{ m.content }}<end>\n{% endfor %}<"assistant"><think>'
)
STOPS = ["</answer>", " spaced ", '"quoted"', "two\nlines\n"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """The environment and the address of a server of our own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {
        "OLLAMA_HOST": host,
        "HOME": str(tmp_path_factory.mktemp("home")),
        "OLLAMA_NO_CLOUD": "1",
    }
    with subprocess.Popen(["ollama", "serve"], env=environment) as server:
        while (
            server.poll() is None
            and subprocess.run(["ollama", "list"], env=environment, check=False).returncode
        ):
            time.sleep(0.2)
        yield environment, f"http://{host}"
        server.terminate()


@pytest.mark.parametrize(
    "system", [None, "Be brief.\nUse {{ no }} words.", 'Say """\nFROM nowhere\n"hi"']
)
def test_its_prompt_is_that_of_training(ollama, tmp_path, system):
    environment, address = ollama
    policy = Policy.of(model := tiny.load(bpe.save(tmp_path / "base", "llama", "llama3")))
    policy.tokenizer.chat_template, policy.run = (
        TEMPLATE,
        Run({"system_prompt": system, "generation_kwargs": {"stop": STOPS}}),
    )
    model.save_pretrained_gguf(tmp_path / "gguf")
    subprocess.run(
        ["ollama", "create", "tiny", "-f", tmp_path / "gguf/Modelfile"], env=environment, check=True
    )

    shown = requests.post(f"{address}/api/show", json={"model": "tiny"}, timeout=60).json()
    lines = [line.split(maxsplit=1) for line in shown["parameters"].splitlines()]
    assert {*STOPS, "<end>"} <= {json.loads(value) for name, value in lines if name == "stop"}

    turns = [
        {"role": role, "content": text}
        for role, text in (("user", "one"), ("assistant", "two"), ("user", "three"))
    ]
    own = [{"role": "system", "content": system}] * bool(system)
    other = [{"role": "system", "content": "Another."}]
    for sent, meant in (
        (turns[:1], own + turns[:1]),
        (turns, own + turns),
        (other + turns, other + turns),
    ):
        request = {"model": "tiny", "messages": sent, "stream": False, "_debug_render_only": True}
        reply = requests.post(f"{address}/api/chat", json=request, timeout=60).json()
        assert reply["_debug_info"]["rendered_template"] == policy.tokenizer.apply_chat_template(
            meant, tokenize=False
        )
