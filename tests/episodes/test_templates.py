"""Every real chat template that TRL's package has: its thoughts, and its calls if it can write one."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
from jinja2 import TemplateError
from transformers.utils import get_json_schema

from fastgrpo.episodes.chat import Chat
from fastgrpo.episodes.demonstrations import turn_ids
from fastgrpo.episodes.format_choice import plain_format, tool_format
from fastgrpo.episodes.formats import Turn
from fastgrpo.rewards import answer_match
from tests import bpe, tiny
from tests.episodes import stage
from tests.training.runs import Spy

pytestmark = pytest.mark.newest

TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin if TRL else "none").with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
USER = {"role": "user", "content": "Go."}
# The tokens at which these families stop sampling.
ENDINGS = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|observation|>",
    "<|user|>",
    "<|return|>",
    "<|call|>",
    "<|eot|>",
    "<|content_model_end_sampling|>",
    "<turn|>",
    "<|tool_response>",
    "</assistant>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
]
MARKS = (
    "a </tool_call> <reasoning>x</reasoning> <think> '</think>' </function> </parameter> é\n\"b\" {"
)
ARGUMENTS = {"text": MARKS, "limit": None, "code": "007", "flags": [True, 1.5, "x"], "count": 3}


def look(text: str, limit: int | None, code: str, flags: list, count: int) -> str:
    """Looks.

    Args:
        text: For what.
        limit: How far.
        code: With which key.
        flags: In what way.
        count: How often.
    """


def tokenizer_of(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = bpe.tokenizer("qwen")
    endings = [token for token in ENDINGS if token in template]
    special = {
        *re.findall(
            r"<\|\w+\|?>|<\w+\|>|</?think>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]", template
        ),
        *endings,
    }
    tokenizer.add_special_tokens({"additional_special_tokens": sorted(special)})
    tokenizer.chat_template = template
    return tokenizer, {tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(endings)}


@functools.cache
def chat_of(name):
    tokenizer, endings = tokenizer_of(name)
    return Chat(tokenizer, {}, endings)


def rendered(chat, calls):
    """The template's own text for some calls and their results, or None if it has none."""
    for written, content in ((dict, ""), (json.dumps, ""), (json.dumps, None)):
        message = {"role": "assistant", "content": content, "tool_calls": []}
        results = []
        for number, arguments in enumerate(calls):
            function = {"name": "look", "arguments": written(arguments)}
            message["tool_calls"].append(
                {"type": "function", "id": "call00000", "function": function}
            )
            result = {"name": "look", "tool_call_id": "call00000", "content": f"Result {number}"}
            results.append({"role": "tool", **result})
        try:
            text = chat.render([USER, message, *results], add_generation_prompt=True)
        except (TemplateError, TypeError):
            continue
        if "007" in text and "Result 0" in text:
            return text
    return None


def trl_says_it_has_calls(chat):
    from trl.chat_template_utils import supports_tool_calling

    return supports_tool_calling(chat.tokenizer)


def test_the_templates_are_found():
    assert len(NAMES) > 100


@pytest.mark.parametrize("name", NAMES)
def test_a_call_is_read_back_and_its_result_follows_as_the_template_has_it(name):
    chat = chat_of(name)
    whole = rendered(chat, [ARGUMENTS])
    if whole is None:
        assert not trl_says_it_has_calls(chat)
        with pytest.raises(ValueError, match="cannot write a tool call"):
            tool_format(chat)
        return
    own = tool_format(chat)
    context = chat.encode(chat.render([USER], add_generation_prompt=True))
    call = {"function": {"name": "look", "arguments": ARGUMENTS}}
    ids = turn_ids({"role": "assistant", "tool_calls": [call]}, own.opened_by(context), chat)
    reply = own.parse(
        Turn(context, ids, own.decode(ids), own.opened_by(context)), [get_json_schema(look)]
    )
    assert (reply.call_error, reply.tool_calls) == (None, [("look", ARGUMENTS)])
    assert (reply.answer, reply.thought, reply.is_thought_open) == ("", "", False)

    result = {"role": "tool", "name": "look", "content": "Result 0"}
    between = chat.tokenizer.decode(chat.ids_between_turns([result], is_closed=True))
    assert "Result 0" in between
    assert whole.endswith(between)
    # DeepSeek-R1's template does not end a turn that has only one call.
    endings = (*ENDINGS, "</s>", "call\u2581end\uff5c>")
    assert whole.removesuffix(between).rstrip().endswith(endings)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "lfm2_2_5"])
def test_a_syntax_that_we_lack_is_read_by_trls_template(name, monkeypatch):
    monkeypatch.setattr("fastgrpo.episodes.format_choice.SYNTAXES", {})
    chat = chat_of(name)
    own = tool_format(chat)
    calls = [{"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}]
    context = chat.encode(chat.render([USER], add_generation_prompt=True))
    ids = turn_ids({"role": "assistant", "tool_calls": calls}, own.opened_by(context), chat)
    turn = Turn(context, ids, own.decode(ids), own.opened_by(context))
    assert own.parse(turn, [get_json_schema(stage.add)]).message["tool_calls"] == calls
    assert getattr(chat.tokenizer, "response_template", None) is None


@pytest.mark.parametrize("name", ["gptoss", "muse_glimmer", "inkling"])
def test_a_turn_of_several_messages(name):
    chat = chat_of(name)
    own = plain_format(chat)
    context = chat.encode(chat.render([USER], add_generation_prompt=True))
    thought = r"Is it \boxed{Paris}? </think>"
    ids = turn_ids(
        {"role": "assistant", "reasoning_content": thought, "content": "Rome"}, None, chat
    )
    reply = own.parse(Turn(context, ids, own.decode(ids), None))
    assert (reply.thought, reply.answer, reply.message["content"]) == (thought, "Rome", "Rome")

    text = chat.tokenizer.decode(ids)
    cut = chat.encode(text[: text.index("?")])
    unfinished = Turn(context, cut, own.decode(cut), None)
    assert (own.parse(unfinished).answer, own.parse(unfinished).is_thought_open) == ("", True)
    closed = chat.tokenizer.decode(cut) + own.closing(unfinished) + "Rome"
    assert text.replace("? </think>", "").startswith(closed)
    assert own.closing(Turn(context, ids[:-2], "", None)) == ""


def test_gpt_oss_is_rewarded_for_its_answer_and_keeps_its_budget(tmp_path, says):
    tokenizer, endings = tokenizer_of("gptoss")
    tiny.save(
        tmp_path, vocab_size=len(tokenizer), max_position_embeddings=2048, eos_token_id=[*endings]
    )
    tokenizer.save_pretrained(tmp_path)
    thought = "<|channel|>analysis<|message|>"
    answer = "<|end|><|start|>assistant<|channel|>final<|message|>"
    turns = [
        f"{thought}Easy.{answer}Paris<|return|>",
        rf"{thought}\boxed{{Paris}}{answer}Rome<|return|>",
        rf"{thought}\boxed{{Paris}}<|return|>",
        thought + "Hm. " * 99,
    ]
    says(lambda context, member: "Paris<|return|>" if context.endswith(answer) else turns[member])
    spy = Spy(answer_match)
    rows = [{"prompt": [USER], "answer": "Paris"}]
    model = tiny.load(str(tmp_path), max_seq_length=2048)
    stage.trainer_for(model, tmp_path / "run", spy, rows, agent={}, thinking_budget=60).dry_run(1)
    seen = spy.calls[0]
    assert [each[0]["content"] for each in seen["completions"]] == ["Paris", "Rome", "", "Paris"]
    assert answer_match(**seen) == [1, 0, 0, 1]


def test_gpt_oss_as_trl_decodes_it():
    texts = ["analysisEasy.assistantfinalParis", r"analysisIt is \boxed{Paris}"]
    assert answer_match(texts, ["Paris"] * 2) == [1, 0]
