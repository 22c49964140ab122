"""The examples in the README and the docs run, and their links lead somewhere."""

import copy
import re
import shlex
from pathlib import Path

import pytest

from fastgrpo import GRPOTrainer
from fastgrpo.cli import main
from tests import bpe, tiny
from tests.training.runs import ROWS, make_trainer, moved, vowels

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def first_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


def test_the_readmes_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = first_example("README.md")
    assert len(code.strip().splitlines()) <= 10
    model = bpe.save(tmp_path / "model", "llama", "llama3", max_position_embeddings=48)
    for large, small in {
        "Qwen/Qwen2.5-1.5B-Instruct": model,
        "max_steps=250": "max_steps=2",
        "(500)": "(54)",
    }.items():
        assert large in code
        code = code.replace(large, small)
    exec(code, {})
    assert (tmp_path / "out/adapter_model.safetensors").exists()
    assert (tmp_path / "out/report.html").exists()
    assert "pass@4" in capsys.readouterr().out


@pytest.mark.newest
def test_every_command_of_the_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, model = (
        (ROOT / "docs/tutorial.md").read_text(),
        bpe.save(tmp_path / "model", "llama", "llama3"),
    )
    exec(first_example("docs/tutorial.md"), {})
    settings = re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1].replace(
        "max_steps: 30", "max_steps: 2"
    )
    Path("numbers.yaml").write_text(settings.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model))
    commands = re.findall(r"^fastgrpo (.*)", text, re.MULTILINE)
    assert [main(shlex.split(command)) for command in commands] == [0] * 8
    assert all(
        Path(name).exists()
        for name in ("comparison.html", "out/merged/config.json", "out/gguf/Modelfile")
    )


def test_the_reward_example(llama, tmp_path):
    exec(first_example("docs/rewards.md"), names := {})
    reward, chat = names["names_the_city"], lambda role, text: [{"role": role, "content": text}]
    completions = [chat("assistant", text) for text in ("Oslo", "It is oslo.", "Rome", "Rome")]
    assert reward(completions, city=["Oslo"] * 3 + [""]) == [1.0, 0.5, 0.0, None]
    make_trainer(llama, tmp_path, reward, [{"prompt": chat("user", "where?"), "city": "a"}]).train()


def test_the_example_of_an_own_loss(llama, tmp_path):
    """On-policy, leave-one-out REINFORCE has the gradient of unscaled GRPO, times n / (n - 1)."""
    section = (ROOT / "docs/api.md").read_text().partition("### Your own loss")[2]
    default = make_trainer(
        copy.deepcopy(llama), tmp_path, vowels, max_steps=1, scale_rewards="none"
    )
    names = {
        "GRPOTrainer": GRPOTrainer,
        "model": llama,
        "reward_funcs": vowels,
        "args": default.args,
        "train_dataset": ROWS,
    }
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    assert tiny.distance(moved(names["trainer"]), moved(default) * 4 / 3) < 1e-4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles
            ]
    assert page.name == "README.md" or f"docs/{page.name}" in PAGES[0].read_text()
