import numpy as np
import pytest

from fastgrpo.rewards import json_match

ORDER = {"name": "Ana", "qty": 3, "to": {"city": "Oslo", "zip": "0150"}}
TEXT = '{"qty": 3.0, "name": "Ana", "to": {"city": "Oslo", "zip": "0150"}}'
SCHEMA = {"type": "object", "required": ["qty"], "properties": {"qty": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("completion", "reward"),
    [
        (TEXT, 1),
        (f"Here it is: {TEXT}. Anything else?", 1),
        (f"Field [1] is the name.\n```json\n{TEXT}\n```", 1),
        (f"<answer>{TEXT}</answer>", 1),
        (f'<think>{{"qty": 1}}</think>{TEXT}', 1),
        (TEXT.replace("Ana", "Bo"), 2 / 3),
        (TEXT.replace("Oslo", "oslo"), 2.5 / 3),
        (TEXT.replace("3.0", '"3"'), 2 / 3),
        (TEXT.replace("3.0", '3, "spare": 1'), 3 / 4),
        ('{"name": "Ana"}', 1 / 3),
        ("{}", 0),
        (f"[{TEXT}]", 0),
        (f"{TEXT} or {TEXT.replace('Ana', 'Bo')}", 0),
        (f"```\n{TEXT}\n```\nor\n```\n{TEXT.replace('Ana', 'Bo')}\n```", 0),
        (TEXT.replace('"name"', '"name": "Bo", "name"'), 0),
        (str(ORDER), 0),
        (TEXT[:-1], 0),
        ("[" * 100_000 + "]" * 100_000, 0),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_each_field_earns_its_share(completion, reward):
    cells = [ORDER, TEXT, str(ORDER), ORDER | {"qty": np.int64(3), "absent": None}]
    assert json_match([completion] * 4, answer=cells) == pytest.approx([reward] * 4)
    assert json_match([completion], answer=[ORDER], partial_credit=False) == [reward == 1]


@pytest.mark.parametrize("mark", ["```x```", "<answer>1</answer>", "\\\\boxed{1}", "#### 1"])
def test_a_mark_inside_a_string_is_text(mark):
    text = f'{{"note": "{mark}"}}'
    answers = [text, f"Sure: {text}", f"```json\n{text}\n```"]
    assert json_match(answers, answer=[text] * 3) == [1, 1, 1]


def test_an_array_is_compared_in_order():
    assert json_match(["[1, 2]", "[2, 1]", "[1]", "[true, 2]"], answer=[[1, 2]] * 4) == [
        1,
        0,
        0.5,
        0.5,
    ]


def test_a_schema_judges_alone_or_first():
    answers = ['{"qty": 1}', '{"qty": "1"}', '{"name": "Ana"}', "one"]
    assert json_match(answers, schema=SCHEMA) == [1, 0, 0, 0]
    truths = [{"qty": 1, "name": "Ana"}] * 4
    assert json_match(answers, answer=truths, schema=SCHEMA) == [0.5, 0, 0, 0]


def test_bad_input_is_named():
    assert json_match([TEXT] * 2, answer=[None, " "]) == [None, None]
    with pytest.raises(ValueError, match="'Paris' is not a JSON object"):
        json_match([TEXT], answer=["Paris"])
    with pytest.raises(ValueError, match="column `answer`, or the option `schema`"):
        json_match([TEXT])
    with pytest.raises(ValueError, match="no JSON Schema"):
        json_match([TEXT], schema={"type": "thing"})
