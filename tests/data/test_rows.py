import bz2
import csv
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
import tracemalloc

import pytest

from fastgrpo import load_prompts
from fastgrpo.data import demo, json_records
from fastgrpo.data.rows import Rows

RECORDS = [
    {"question": 'Café: "1, 2"; then\n3?', "answer": "007"},
    {"question": "Two", "answer": "1,000"},
]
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
        (
            "a.csv",
            ("sep=;\r" + 'question;answer\r"Café: ""1, 2""; then\r3?";007\rTwo;1,000').encode(
                "utf-16"
            ),
        ),
        ("a.csv", CSV),
        ("a.jsonl.gz", gzip.compress(JSONL.encode("utf-16"))),
        ("a [1].csv.xz", lzma.compress(CSV.encode())),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.json", "".join("\ufeff" + line for line in JSONL.splitlines(keepends=True))),
        ("a.json", "\n".join(json.dumps({"data": [record]}) for record in RECORDS)),
        ("a.json.bz2", bz2.compress(json.dumps(RECORDS, indent=2).encode("utf-16"))),
        ("a.json", json.dumps({"version": 1, "data": RECORDS}, indent=2)),
        ("a.json", json.dumps({"test": [{"question": "other"}], "train": RECORDS})),
        ("a.json", json.dumps({name: [record[name] for record in RECORDS] for name in RECORDS[0]})),
        ("a.txt", JSONL),
        (
            "a.txt",
            'question\tanswer\r\n"Café: ""1, 2""; then\n3?"\t007\r\nTwo\t1,000\r\n'.encode(
                "utf-16"
            ),
        ),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "My prompts\n\n" + CSV.replace("question,answer", "Question, Answer") + ",\n"),
        ("a.csv", 'question;answer\n"Café: ""1, 2""; then\n3?";007\nTwo;1,000\n'),
        (
            "a.csv",
            CSV.replace(",answer", ", answer").replace(",007", ", 007").replace("Two,", "Two, "),
        ),
        ("a.tsv", 'question\tanswer\n"Café: ""1, 2""; then\n3?"\t007\nTwo\t1,000\n'),
    ],
)
def test_the_same_content_gives_the_same_rows(tmp_path, name, content):
    assert pairs(load(tmp_path, name, content)) == RECORDS


@pytest.mark.parametrize("orient", [None, "records", "index", "split", "table"])
def test_json_as_pandas_writes_it(tmp_path, orient):
    frame = pytest.importorskip("pandas").DataFrame(RECORDS * 20_000)  # longer than a row may be
    assert pairs(load(tmp_path, "a.json", frame.to_json(orient=orient))) == RECORDS * 20_000


def test_a_data_frame_and_a_list():
    frame = pytest.importorskip("pandas").DataFrame(
        [*RECORDS, {"question": "Three"}], index=[6, 2, 9]
    )
    assert pairs(load_prompts(frame)) == [*RECORDS, {"question": "Three", "answer": None}]
    assert pairs(load_prompts(RECORDS)) == RECORDS


def test_a_workbook(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Only notes"])
    sheet = book.create_sheet("Problems")
    for cells in (
        ["A title"],
        [],
        ["Question", "Answer"],
        *map(dict.values, RECORDS),
        ["a", 0.1 + 0.2],
        ["b"],
    ):
        sheet.append(list(cells))
    for value, layout in ((7, "000"), (0.25, "0%"), (12, "General")):
        sheet.append(["c", value])
        sheet.cell(sheet.max_row, 2).number_format = layout
    book.save(tmp_path / "a.xlsx")
    rows = pairs(load_prompts(tmp_path / "a.xlsx"))
    assert (rows[:2], [row["answer"] for row in rows[2:]]) == (
        RECORDS,
        ["0.3", "", "007", "25%", "12"],
    )

    for cells in (["question"], ["held out"]):
        (book["test"] if "test" in book else book.create_sheet("test")).append(cells)
    book.save(tmp_path / "a.xlsx")
    assert [row["prompt"] for row in load_prompts(tmp_path / "a.xlsx", split="test")] == [
        "held out"
    ]
    with pytest.raises(ValueError, match=r"under \['Problems', 'test'\]"):
        load_prompts(tmp_path / "a.xlsx")


def test_plain_text_has_a_prompt_on_each_line(tmp_path):
    rows = load(tmp_path, "a.txt", 'One, "two"\r\n\r\n[3] four'.encode("utf-8-sig"))
    assert list(rows) == [{"prompt": 'One, "two"'}, {"prompt": "[3] four"}]


def test_an_encoding_is_given_and_never_guessed(tmp_path):
    assert pairs(load(tmp_path, "a.csv", CSV.encode("cp1252"), encoding="cp1252")) == RECORDS
    assert pairs(load(tmp_path, "a.csv", CSV.encode("utf-8-sig"), encoding="cp1252")) == RECORDS
    assert (
        load(tmp_path, "a.csv", "prompt\n你好".encode("gbk"), encoding="gbk")[0]["prompt"] == "你好"
    )
    with pytest.raises(ValueError, match="encoding='windows' is not known"):
        load(tmp_path, "a.csv", CSV, encoding="windows")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_the_limit_counts_characters_and_can_be_raised(tmp_path, name):
    def saved(text):
        return json.dumps({"prompt": text}) if name == "a.jsonl" else f"prompt\n{text}"

    assert len(load(tmp_path, name, saved("字😀" * 450_000))[0]["prompt"]) == 900_000
    with pytest.raises(ValueError, match="--max-row-characters"):
        load(tmp_path, name, saved("a" * 1_500_000))
    assert (
        len(load(tmp_path, name, saved("a" * 1_500_000), max_row_characters=2_000_000)[0]["prompt"])
        == 1_500_000
    )


@pytest.mark.parametrize("writer", ["pandas", "datasets"])
@pytest.mark.parametrize("text", ["q", 'it\'s "so" } {\n' * 9])
def test_chats_in_a_csv_file(tmp_path, writer, text):
    chat = [{"role": "system", "content": "s"}, {"role": "user", "content": text}]
    records, library = (
        [{"prompt": chat, "reward_model": {"ground_truth": "007"}}],
        pytest.importorskip(writer),
    )
    (library.DataFrame if writer == "pandas" else library.Dataset.from_list)(records).to_csv(
        tmp_path / "a.csv"
    )
    (row,) = load_prompts(tmp_path / "a.csv")
    assert (row["prompt"], row["answer"]) == (chat, "007")


USER, REPLY = {"role": "user", "content": "Add"}, {"role": "assistant", "content": "5"}


@pytest.mark.parametrize(
    ("record", "options", "prompt"),
    [
        ({"instruction": "Add", "input": "2 and 3", "output": "5"}, {}, "Add\n\n2 and 3"),
        ({"instruction": "Add", "input": "", "output": "5"}, {}, "Add"),
        ({"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "5"}}, {}, [USER]),
        ({"a": {"b": "Add", "c": "5"}}, {"prompt_column": "a.b", "answer_column": "a.c"}, "Add"),
        (
            {"conversations": [{"from": "human", "value": "Add"}, {"from": "gpt", "value": "5"}]},
            {},
            [USER],
        ),
        ({"Messages": [USER, REPLY]}, {}, [USER]),
        ({"prompt": [USER, REPLY], "answer": "5"}, {}, [USER]),
        (
            {"prompt": [USER, REPLY | {"content": "So"}], "answer": "5"},
            {},
            [USER, REPLY | {"content": "So"}],
        ),
        (
            {"x": 2, "y": "{x}", "answer": "5"},
            {"prompt_template": "{x} + {y} in \\boxed{{}}"},
            "2 + {x} in \\boxed{}",
        ),
    ],
)
def test_the_usual_layouts_keep_the_answer_out_of_the_prompt(tmp_path, record, options, prompt):
    (row,) = load(tmp_path, "a.jsonl", json.dumps(record), **options)
    assert (row["prompt"], row["answer"]) == (prompt, "5")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{question} {Answer}", "has the answer"),
        ("{absent}", "is absent"),
        ("{question} \\boxed{}", "brace twice"),
    ],
)
def test_a_bad_template_is_refused(tmp_path, template, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, "a.csv", CSV, prompt_template=template)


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
    datasets.DatasetDict(test=datasets.Dataset.from_list(RECORDS)).save_to_disk(
        str(tmp_path / "saved")
    )
    assert (
        pairs(load_prompts(tmp_path / "saved", split="test"))
        == pairs(load_prompts(tmp_path / "saved/test"))
        == RECORDS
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
        # Some are longer than the buffers that files are read with.
        return "x" + "".join(generator.choices(parts, k=generator.choice([0, 5, 5, 60, 30_000])))

    records = [{"question": text(), "answer": text()} for _ in range(generator.randint(1, 12))]
    ascii_only, table = generator.random() < 0.5, io.StringIO()
    writer = csv.DictWriter(
        table, records[0], delimiter=generator.choice(",;\t|"), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(records)
    forms = {
        "a.jsonl": "\n".join(json.dumps(record, ensure_ascii=ascii_only) for record in records),
        "a.json": json.dumps(records, ensure_ascii=ascii_only, indent=generator.choice([None, 2])),
        "a.csv": generator.choice(["", "A title\n\n"]) + table.getvalue(),
    }
    for name, content in forms.items():
        saved = content.replace("\n", generator.choice(["\n", "\r\n"]))
        assert (
            pairs(
                load(
                    tmp_path, name, saved.encode(generator.choice(["utf-8", "utf-8-sig", "utf-16"]))
                )
            )
            == records
        )


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "rows"), [("a.jsonl", 1_000_000), ("a.json", 200_000), ("a.csv", 200_000)]
)
def test_memory_does_not_grow_with_the_file(tmp_path, name, rows):
    def peak(count):
        question = "How much? " * (10_000_000 // rows)
        line = (
            f"{question},1\n"
            if name == "a.csv"
            else json.dumps({"question": question, "answer": 1})
        )
        head, between = ("question,answer\n", "") if name == "a.csv" else ("", "\n")
        (tmp_path / name).write_text(head + between.join([line] * count))
        code = "import sys, fastgrpo; print(len(fastgrpo.load_prompts(sys.argv[1])), open('/proc/self/status').read())"
        words = subprocess.check_output(
            [sys.executable, "-c", code, tmp_path / name], text=True
        ).split()
        (tmp_path / name).unlink()
        assert int(words[0]) == count
        return int(words[words.index("VmHWM:") + 1]) * 1024

    assert peak(rows) - peak(rows // 20) < 2**21  # The file has 100 MB.


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2", ".xz"])
def test_a_file_that_is_read_whole_has_a_size_limit(tmp_path, monkeypatch, suffix):
    compress = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}[suffix]
    monkeypatch.setattr(json_records, "MAX_DOCUMENT_BYTES", 2**20)
    name, full = f"a.json{suffix}", json.dumps(RECORDS).encode().ljust(2**20)
    assert pairs(load(tmp_path, name, compress(full))) == RECORDS
    with pytest.raises(ValueError, match=r"more than 1 MiB of JSON.*JSON Lines \(.jsonl\)"):
        load(tmp_path, name, compress(full + b" "))
    assert pairs(load(tmp_path, name, compress(JSONL.encode() + full))) == RECORDS * 2


def test_a_small_archive_of_a_huge_file_is_refused_without_being_held(tmp_path):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b"\n" * 2**20) * 4096)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="more than 128 MiB"):
            load_prompts(tmp_path / "a.json.gz")
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_named_columns_and_the_others_are_kept(tmp_path):
    rows = load(
        tmp_path, "a.csv", "q,gold,level\nx,1,hard\n", prompt_column="q", answer_column="gold"
    )
    assert list(rows) == [{"q": "x", "gold": "1", "level": "hard", "prompt": "x", "answer": "1"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "cut', "line 3: this record is not valid JSON"),
        ("a.jsonl", JSONL + "[" * 100_000, "line 3: this row is nested more than 32"),
        ("a.json", "[" * 100_000, "a.json: this row is nested more than 32"),
        (
            "a.json",
            json.dumps(RECORDS)[:-1] + ",]",
            "line 1: .*not valid JSON.*none after the last",
        ),
        ("a.json", "[\n" + JSONL + "]", "line 3: .*column 1.*one comma between its records"),
        ("a.json", "\n".join([json.dumps(RECORDS)] * 2), "line 2: more text follows.*in one list"),
        ("a.json", JSONL.replace("}\n", "},\n"), "line 1: more text follows.*no commas"),
        ("a.json", JSONL + "{", "line 3: this record is not valid JSON"),
        ("a.json", '[{"question": "a", "question": "b"}]', "'question' is there twice.*value 'b'"),
        (
            "a.json",
            json.dumps(RECORDS, indent=1, ensure_ascii=False).encode("latin-1"),
            "line 3: this is not UTF-8",
        ),
        ("a.json", " \n", "has no rows"),
        ("a.jsonl", json.dumps(RECORDS, indent=1), r"line 1: .*name it \.json"),
        ("a.jsonl", JSONL.replace("}\n", "},\n"), "line 1: .*no comma after it"),
        ("a.jsonl", JSONL.replace("}\n", "}"), "line 1: .*each line holds one whole record"),
        ("a.jsonl.gz", gzip.compress(b"[" + b"{}," * 2**22, 1), r"line 1: .*name the file \.json"),
        ("a.jsonl.gz", gzip.compress(b'{"' + b"a" * 2**24, 1), "line 1: this row has more than"),
        (
            "a.jsonl",
            '{"question": "a", "x": ' + "[" * 32 + "]" * 32 + "}",
            "line 1: this row is nested more than 32",
        ),
        (
            "a.jsonl",
            JSONL + '{"question": "' + "a" * 1_000_001 + '"}',
            "line 3: this row has more than 1,000,000",
        ),
        (
            "a.csv",
            CSV + '"open,4\n' + "a,b\n" * 300_000,
            "line 5: this row has more than 1,000,000",
        ),
        ("a.json", json.dumps(RECORDS)[:-1], "the list has no closing"),
        (
            "a.json",
            json.dumps([*RECORDS, {"question": 4}], indent=1),
            "a.json, item 3: the prompt is 4",
        ),
        (
            "a.jsonl",
            '{"question": "a", "question": "b"}',
            "line 1: the key 'question' is there twice",
        ),
        ("a.jsonl", '{"question": "cut \\ud83d"}', "line 1: the prompt has half of a character"),
        ("a.jsonl", JSONL.encode("utf-16-le"), "line 1: this is not UTF-8"),
        ("a.jsonl", JSONL.encode("utf-16")[:-1], "not valid UTF-16"),
        (
            "a.csv",
            "question,input\nGreet,\nAdd,2 and 3\n",
            "line 3: both 'question' and 'input'.*--prompt-template",
        ),
        (
            "a.csv",
            "question,solution,Target\na,b,c\n",
            "line 2: both 'solution' and 'Target'.*--answer-column",
        ),
        (
            "a.jsonl",
            json.dumps({"messages": [{"role": "assistant", "content": "4"}]}),
            "only the assistant's answer",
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
        ("a.xlsx", "PK", "not a valid Excel workbook"),
        ("a.docx", "PK", "Save it as one of"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.jsonl.gz", JSONL, "cannot be read"),
        ("a.csv", CSV.encode("cp1252"), r"line 2: this is not UTF-8.*encoding= \(--encoding\)"),
        (
            "a.csv",
            "prompt\n\"[{'role': 'user', 'content': array([1])}]\"",
            "line 2: .*looks like messages",
        ),
        (
            "a.json",
            json.dumps({"dev": RECORDS, "test": RECORDS}),
            r"under \['dev', 'test'\].*--split",
        ),
        ("a.json", json.dumps({"test": RECORDS}), "none under 'train'"),
        ("a.txt", "What is 1 + 1?\t2\n", "may be a table"),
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
    assert [
        row["prompt"] for row in Rows.of([{"prompt": "a"}, {"prompt": own}]).as_chat("given")
    ] == [
        [{"role": "system", "content": "given"}, {"role": "user", "content": "a"}],
        own,
    ]


def test_the_demo_holds_its_numbers_out():
    def numbers(row):
        return frozenset(
            int(word.strip(",?")) for word in row["prompt"].split() if word[0].isdigit()
        )

    training, held_out = demo.rows()
    assert not set(map(numbers, training)) & set(map(numbers, held_out))
    assert all(int(row["answer"]) == max(numbers(row)) for row in training + held_out)
