import json

import pyarrow
import pyarrow.parquet
import pytest

from fastgrpo.data import demo
from fastgrpo.data.rows import as_chat, load_rows

RECORDS = [{"question": 'Café: "1, 2"; then\n3?', "answer": "007"}, {"question": "Two", "answer": "1,000"}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'question,answer\n"Café: ""1, 2""; then\n3?",007\nTwo,"1,000"\n'


def load(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_rows(str(tmp_path / name), **options)


def pairs(rows):
    return [{"question": row["prompt"], "answer": row["answer"]} for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.jsonl", "\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("a.JSONL", JSONL.encode("utf-16")),
        ("a.json", json.dumps(RECORDS, indent=2).encode("utf-8-sig")),
        ("a.json", JSONL),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "My prompts\n\n" + CSV.replace("question,answer", "Question, Answer") + ",\n"),
        ("a.csv", 'question;answer\n"Café: ""1, 2""; then\n3?";007\nTwo;1,000\n'),
        ("a.tsv", 'question\tanswer\n"Café: ""1, 2""; then\n3?"\t007\nTwo\t1,000\n'),
    ],
)
def test_the_same_content_gives_the_same_rows(tmp_path, name, content):
    assert pairs(load(tmp_path, name, content)) == RECORDS


def test_parquet_file_and_data_set_folder(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "test.parquet")
    assert pairs(load_rows(str(tmp_path / "test.parquet"))) == RECORDS
    assert pairs(load_rows(str(tmp_path), split="test")) == RECORDS
    with pytest.raises(ValueError, match="loading it as a data set failed"):
        load_rows(str(tmp_path), split="validation")


def test_named_columns_and_the_others_are_kept(tmp_path):
    rows = load(tmp_path, "a.csv", "q,gold,level\nx,1,hard\n", prompt_column="q", answer_column="gold")
    assert rows == [{"q": "x", "gold": "1", "level": "hard", "prompt": "x", "answer": "1"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "cut', "line 3: this record is not valid JSON"),
        ("a.jsonl", JSONL + "[" * 100_000, "line 3: this record is not valid JSON"),
        ("a.jsonl", JSONL + '"text"', "line 3: found 'text'"),
        ("a.jsonl", JSONL + '{"question": " "}', "line 3: the prompt is ' '"),
        ("a.jsonl", '{"text": "x"}', r"line 1: none of the columns \['text'\].*--prompt-column"),
        ("a.jsonl", JSONL.encode("latin-1"), "line 1: this is not UTF-8"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", CSV + "How many, then?,4\n", "line 5: 3 cells under 2 columns"),
        ("a.csv", CSV + "```\n", "line 5: 1 cells under 2 columns"),
        ("a.csv", CSV + '"open,4\n', "line 5: unexpected end of data"),
        ("a.csv", "question,question\na,b\n", "two columns are named 'question'"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", "PK", "Save it as one of"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, name, content)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file at"):
        load_rows(str(tmp_path / "absent.jsonl"))


def test_as_chat_keeps_a_conversations_own_system_message():
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "b"}]
    assert [row["prompt"] for row in as_chat([{"prompt": "a"}, {"prompt": own}], "given")] == [
        [{"role": "system", "content": "given"}, {"role": "user", "content": "a"}],
        own,
    ]


def test_the_demo_holds_its_numbers_out():
    def numbers(row):
        return frozenset(int(word.strip(",?")) for word in row["prompt"].split() if word[0].isdigit())

    training, held_out = demo.rows()
    assert not set(map(numbers, training)) & set(map(numbers, held_out))
    assert all(int(row["answer"]) == max(numbers(row)) for row in training + held_out)
