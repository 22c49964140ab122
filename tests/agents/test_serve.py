"""`fastgrpo serve`, with the real client."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import openai
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastgrpo import Endpoint
from fastgrpo.cli import main, serve
from fastgrpo.episodes import service
from tests import tiny
from tests.agents.playing import ask, assistant, client_for, countdown, post, say, user
from tests.episodes import stage
from tests.episodes.stage import END, by_turn, trainer_for
from tests.training.runs import make_trainer

HELLO = [user("Hello.")]


@pytest.fixture
def serving(monkeypatch):
    """The command runs in another thread, until the block ends."""
    started = SimpleQueue()
    run = service.Service.run
    monkeypatch.setattr(serve, "_say", started.put)
    monkeypatch.setattr(service.Service, "run", lambda own: started.put(own) or run(own))

    @contextmanager
    def with_flags(*flags, key="none"):
        argv = ["serve", *map(str, flags), "--port", "0", "--dtype", "float32"]
        thread = threading.Thread(target=main, args=[argv], daemon=True)
        thread.start()
        said = [started.get(timeout=60)]
        while isinstance(said[-1], str):
            said.append(started.get(timeout=60))
        try:
            yield Endpoint(said[-2].split()[-1], key, seed=0)
        finally:
            said[-1].stop()
            thread.join()

    return with_flags


@pytest.fixture(scope="module")
def run(folder, tmp_path_factory):
    """Trained with a system prompt, and a keyword for the template."""
    path = tmp_path_factory.mktemp("run")
    system = {"role": "system", "content": "Be kind."}
    rows = [{"prompt": [system, user(f"Task {number}.")]} for number in range(4)]
    settings = {"max_completion_length": 7, "chat_template_kwargs": {"think": True}}
    model = tiny.load(folder, max_seq_length=2048)
    trainer_for(model, path, rows=rows, agent={}, **settings).train()
    return path


def test_both_models_write_what_transformers_does_with_the_runs_template(folder, run, serving):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "system", "content": "Be kind."}, *HELLO]
    text = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False, think=True
    )
    ids = torch.tensor([tokenizer.encode(text, add_special_tokens=False)])

    def plain(model):
        written = model.generate(ids, max_new_tokens=7, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(written, skip_special_tokens=True).strip()

    base = AutoModelForCausalLM.from_pretrained(folder).float()
    expected = {"base": plain(base), "trained": plain(PeftModel.from_pretrained(base, run))}
    assert expected["base"] != expected["trained"]
    with serving(run) as endpoint:
        client = client_for(endpoint)
        assert [each.id for each in client.models.list()] == ["trained", "base"]

        def check(name):
            reply = client.chat.completions.create(model=name, messages=HELLO, temperature=0)
            assert reply.choices[0].message.reasoning_content == expected[reply.model]
            return reply.model

        names = ["base", "trained", "gpt-4o", "base"] * 4
        answered = list(ThreadPoolExecutor(8).map(check, names))
        assert answered == ["base", "trained", "trained", "base"] * 4


def test_it_samples_as_each_call_asks(folder, serving):
    with serving(folder) as endpoint:
        seeded = [say(endpoint, HELLO, seed=seed, max_tokens=9) for seed in (3, 3, 2)]
        assert seeded[0] == seeded[1] != seeded[2]
        assert say(endpoint, HELLO, max_tokens=9) != say(endpoint, HELLO, max_tokens=9)
        greedy = say(endpoint, HELLO, max_tokens=9, temperature=0)
        for nearly in ({"temperature": 1e-300}, {"top_p": 1e-300}, {"extra_body": {"top_k": 1}}):
            assert say(endpoint, HELLO, max_tokens=9, **nearly) == greedy
        stream = ask(endpoint, HELLO, seed=3, max_tokens=9, stream=True)
        assert "".join(each.choices[0].delta.content or "" for each in stream) == seeded[0]
        assert [each.id for each in client_for(endpoint).models.list()] == ["trained"]


def test_an_agent_runs_on_the_result_and_reads_what_it_read_in_training(
    model, says, tmp_path, serving
):
    contexts = set()
    script = by_turn("<think>Hm.</think>Left.", "Right.", "Up.")
    says(lambda context, member: contexts.add(context) or script(context, member))
    rows = [{"prompt": [{"role": "system", "content": "Task."}, user("Go.")]}]
    seeds = []

    def agent(row, endpoint):
        seeds.append(endpoint.seed)
        endpoint.credit = lambda _: None
        countdown(row, endpoint)

    trainer_for(model, tmp_path, rows=rows, agent={"agent": agent}).train()
    in_training = set(contexts)
    contexts.clear()
    with serving(tmp_path) as endpoint:
        endpoint.seed = seeds[0]
        agent(rows[0], endpoint)
    assert len(contexts) == 3
    assert contexts <= in_training


def test_a_model_that_was_trained_on_plain_text_gets_plain_text(model, says, tmp_path, serving):
    contexts = []
    says(lambda context, _: contexts.append(context) or f"Yes.{END}")
    make_trainer(model, tmp_path, max_steps=1).train()
    with serving(tmp_path) as endpoint:
        assert say(endpoint, [*HELLO, assistant("Yes."), user("question 1:")]) == "Yes."
    assert contexts[-1] == "question 1:"


def test_beyond_loopback_it_needs_a_key(folder, serving, monkeypatch, capsys):
    monkeypatch.delenv("FASTGRPO_API_KEY", raising=False)
    for host in ("0.0.0.0", "::", ""):
        assert main(["serve", folder, "--host", host]) == 1
        assert "Set FASTGRPO_API_KEY" in capsys.readouterr().err
    body = {"messages": HELLO, "max_tokens": 1}
    with serving(folder) as endpoint:
        url = f"{endpoint.base_url}/chat/completions"
        assert [post(url, body)[0], post(url, body, Host="other.test")[0]] == [200, 403]

    monkeypatch.setenv("FASTGRPO_API_KEY", "the-key")
    with serving(folder, key="the-key") as endpoint:
        say(endpoint, HELLO, max_tokens=1)
        assert post(f"{endpoint.base_url}/chat/completions", body)[0] == 401
        endpoint.api_key = "another"
        with pytest.raises(openai.AuthenticationError):
            client_for(endpoint).models.list()


def test_a_port_that_is_taken_is_named(folder, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", folder, "--port", str(taken.getsockname()[1])]) == 1
    assert "Choose another --port" in capsys.readouterr().err


def test_it_goes_on_after_a_dropped_call_a_crowd_and_a_failure(folder, serving, monkeypatch):
    monkeypatch.setattr(service, "MOST_WAITING", 1)

    def script(context, _):
        time.sleep(0.001)
        if "Fail" in context:
            raise FloatingPointError("The logits are not finite.")
        return "" if "Endless" in context else f"Yes.{END}"

    stage.put_words_in_its_mouth(monkeypatch, script)
    with serving(folder) as endpoint:
        with ask(endpoint, [user("Endless.")], stream=True), pytest.raises(openai.RateLimitError):
            say(endpoint, HELLO)
        patient = client_for(endpoint).with_options(max_retries=3).chat.completions
        assert patient.create(model="m", messages=HELLO).choices[0].message.content == "Yes."
        with pytest.raises(openai.InternalServerError, match="not finite"):
            say(endpoint, [user("Fail.")])
        with pytest.raises(openai.APIError, match="not finite"):
            list(ask(endpoint, [user("Fail.")], stream=True))
        assert say(endpoint, HELLO) == "Yes."
