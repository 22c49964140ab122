import csv
import io
import json
import random
import subprocess
import sys

import pytest

from fastgrpo import load_prompts
from fastgrpo.data import demo
from fastgrpo.data.rows import Rows

RECORDS = [{"question": 'Café: "1, 2"; then\n3?', "answer": "007"}, {"question": "Two", "answer": "1,000"}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
CSV = 'question,answer\n"Café: ""1, 2""; then\n3?",007\nTwo,"1,000"\n'


def load(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return load_prompts(str(tmp_path / name), **options)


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
        ("a.json", json.dumps([{"question": None, "answer": float("nan")}, *RECORDS])),
        ("a.jsonl", "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True))),
        ("a.csv", ("sep=;\r" + 'question;answer\r"Café: ""1, 2""; then\r3?";007\rTwo;1,000').encode("utf-16")),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "My prompts\n\n" + CSV.replace("question,answer", "Question, Answer") + ",\n"),
        ("a.csv", 'question;answer\n"Café: ""1, 2""; then\n3?";007\nTwo;1,000\n'),
        ("a.csv", CSV.replace(",answer", ", answer").replace(",007", ", 007").replace("Two,", "Two, ")),
        ("a.tsv", 'question\tanswer\n"Café: ""1, 2""; then\n3?"\t007\nTwo\t1,000\n'),
    ],
)
def test_the_same_content_gives_the_same_rows(tmp_path, name, content):
    assert pairs(load(tmp_path, name, content)) == RECORDS


def test_parquet_file_and_data_set_folder(tmp_path):
    pytest.importorskip("datasets").Dataset.from_list(RECORDS).to_parquet(tmp_path / "test.parquet")
    assert pairs(load_prompts(str(tmp_path / "test.parquet"))) == RECORDS
    assert pairs(load_prompts(str(tmp_path), split="test")) == RECORDS
    with pytest.raises(ValueError, match="loading it as a data set failed"):
        load_prompts(str(tmp_path), split="validation")


def test_a_data_set_of_tables_keeps_its_text_and_a_saved_one_opens(tmp_path):
    datasets = pytest.importorskip("datasets")
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/train.csv").write_text("question,answer\na,007\n")
    assert pairs(load_prompts(tmp_path / "tables")) == [{"question": "a", "answer": "007"}]
    datasets.DatasetDict(test=datasets.Dataset.from_list(RECORDS)).save_to_disk(str(tmp_path / "saved"))
    assert (
        pairs(load_prompts(tmp_path / "saved", split="test")) == pairs(load_prompts(tmp_path / "saved/test")) == RECORDS
    )


def test_a_table_may_hold_conversations(tmp_path):
    chat = [{"role": "user", "content": "a"}]
    rows = load(tmp_path, "a.tsv", f"messages\n{json.dumps(chat)}\n[1] is a list\n")
    assert [row["prompt"] for row in rows] == [chat, "[1] is a list"]
    assert [row["prompt"] for row in rows[1:]] == [rows[-1]["prompt"]]


@pytest.mark.parametrize("seed", range(40))
def test_any_content_comes_back_from_any_form(tmp_path, seed):
    generator = random.Random(seed)
    parts = [*"ab ,;\t|\"'\n[]{}\\:0é😀\u2028", "007", "1,000", "NaN", "null", "question"]

    def text():
        # Some are longer than a piece of the reader's, so that a piece ends inside any kind of token.
        return "x" + "".join(generator.choices(parts, k=generator.choice([0, 5, 5, 60, 30_000])))

    records = [{"question": text(), "answer": text()} for _ in range(generator.randint(1, 12))]
    ascii_only, table = generator.random() < 0.5, io.StringIO()
    writer = csv.DictWriter(table, records[0], delimiter=generator.choice(",;\t|"), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    forms = {
        "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=ascii_only) for record in records),
        "a.json": json.dumps(records, ensure_ascii=ascii_only, indent=generator.choice([None, 2])),
        "a.csv": generator.choice(["", "A title\n\n"]) + table.getvalue(),
    }
    for name, content in forms.items():
        saved = content.replace("\n", generator.choice(["\n", "\r\n"]))
        assert pairs(load(tmp_path, name, saved.encode(generator.choice(["utf-8", "utf-8-sig", "utf-16"])))) == records


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(("name", "rows"), [("a.jsonl", 1_000_000), ("a.json", 200_000), ("a.csv", 200_000)])
def test_memory_does_not_grow_with_the_file(tmp_path, name, rows):
    def peak(count):
        question = "How much? " * (10_000_000 // rows)
        line = f"{question},1\n" if name == "a.csv" else json.dumps({"question": question, "answer": 1})
        head, between, tail = {"a.jsonl": ("", "\n", ""), "a.json": "[,]", "a.csv": ("question,answer\n", "", "")}[name]
        (tmp_path / name).write_text(head + between.join([line] * count) + tail)
        code = "import sys, fastgrpo; print(len(fastgrpo.load_prompts(sys.argv[1])), open('/proc/self/status').read())"
        words = subprocess.check_output([sys.executable, "-c", code, tmp_path / name], text=True).split()
        (tmp_path / name).unlink()
        assert int(words[0]) == count
        return int(words[words.index("VmHWM:") + 1]) * 1024

    assert peak(rows) - peak(rows // 20) < 2**21  # The file has 100 MB.


def test_named_columns_and_the_others_are_kept(tmp_path):
    rows = load(tmp_path, "a.csv", "q,gold,level\nx,1,hard\n", prompt_column="q", answer_column="gold")
    assert list(rows) == [{"q": "x", "gold": "1", "level": "hard", "prompt": "x", "answer": "1"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "cut', "line 3: this record is not valid JSON"),
        ("a.jsonl", JSONL + "[" * 100_000, "line 3, item 1: this row is nested more than 32"),
        ("a.jsonl", '{"question": "a", "x": ' + "[" * 32 + "]" * 32 + "}", "line 1: this row is nested more than 32"),
        ("a.jsonl", JSONL + '{"question": "' + "a" * 1_000_000 + '"}', "line 3: this row has more than 1,000,000"),
        ("a.csv", CSV + '"open,4\n' + "a,b\n" * 300_000, "line 5: this row has more than 1,000,000"),
        ("a.json", json.dumps(RECORDS)[:-1], "the list has no closing"),
        ("a.json", json.dumps([*RECORDS, {"question": 4}], indent=1), "line 10, item 3: the prompt is 4"),
        ("a.jsonl", '{"question": "a", "question": "b"}', "line 1: the key 'question' is there twice"),
        ("a.jsonl", '{"question": "cut \\ud83d"}', "line 1: the prompt has half of a character"),
        ("a.jsonl", JSONL.encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "not valid UTF-16"),
        (
            "a.csv",
            "instruction,input\nGreet,\nAdd,2 and 3\n",
            "line 3: both 'instruction' and 'input'.*--prompt-column",
        ),
        ("a.csv", "question,solution,Target\na,b,c\n", "line 2: both 'solution' and 'Target'.*--answer-column"),
        (
            "a.jsonl",
            json.dumps({"messages": [{"role": "assistant", "content": "4"}]}),
            "end with the assistant's answer",
        ),
        ("a.jsonl", JSONL + '"text"', "line 3: found 'text'"),
        ("a.jsonl", JSONL + '{"question": " ", "answer": 1}', "line 3: the prompt is ' '"),
        ("a.jsonl", '{"text": "x"}', r"line 1: none of the columns \['text'\].*--prompt-column"),
        ("a.jsonl", JSONL.encode("latin-1"), "line 1: this is not UTF-8"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", CSV + "How many, then?,4\n", "line 5: 3 cells under 2 columns"),
        ("a.csv", CSV + "```\n", "line 5: 1 cells under 2 columns"),
        ("a.csv", CSV + '"open,4\n', "line 5: unexpected end of data"),
        ("a.csv", "question,question\na,b\n", "two columns are named 'question'"),
        ("a.parquet", "PAR1", "not a valid Parquet file"),
        ("a.xlsx", "PK", "Save it as one of"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, name, content)


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file at"):
        load_prompts(str(tmp_path / "absent.jsonl"))


def test_as_chat_keeps_a_conversations_own_system_message():
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "b"}]
    assert [row["prompt"] for row in Rows.of([{"prompt": "a"}, {"prompt": own}]).as_chat("given")] == [
        [{"role": "system", "content": "given"}, {"role": "user", "content": "a"}],
        own,
    ]


def test_the_demo_holds_its_numbers_out():
    def numbers(row):
        return frozenset(int(word.strip(",?")) for word in row["prompt"].split() if word[0].isdigit())

    training, held_out = demo.rows()
    assert not set(map(numbers, training)) & set(map(numbers, held_out))
    assert all(int(row["answer"]) == max(numbers(row)) for row in training + held_out)
