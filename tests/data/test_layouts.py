"""The model gets what a row says, in the layouts of well-known data sets and of spreadsheets."""

import gzip
import json
import re
import shlex
import tracemalloc
import zipfile

import pytest

from fastgrpo import load_prompts
from fastgrpo.data import images
from fastgrpo.settings import files
from fastgrpo.settings.job_file import converted

ARC = {"text": ["Hot", "Cold"], "label": ["A", "B"]}


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"question": "Ice?", "choices": ["Hot", "Cold"], "answer": 1}, "Ice? \n0. Hot\n1. Cold"),
        ({"question": "Ice?", "choices": ARC, "answerKey": "B"}, "Ice? \nA. Hot\nB. Cold"),
        ({"question": "Sum?", "options": ["A)21", "B)2.5"], "correct": "A"}, "Sum? \nA)21\nB)2.5"),
        ({"Body": "Al has 3.", "Question": "How many?", "Answer": 3}, "Al has 3. How many?"),
        (
            {"question": "Ice?", "A": "Hot", "B": "Cold", "C": "Wet", "answer": "B"},
            "Ice? (A) Hot (B) Cold (C) Wet",
        ),
        ({"context": "Al won.", "question": "Who?", "answers": {"text": ["Al"]}}, "Al won. Who?"),
    ],
)
def test_a_part_of_the_prompt_is_not_dropped_and_the_advice_works(record, prompt):
    with pytest.raises(ValueError, match="the model would not see the column") as caught:
        load_prompts([record])
    (template,) = shlex.split(re.search(r"--prompt-template ('.*?')", str(caught.value))[1])
    assert load_prompts([record], prompt_template=template)[0]["prompt"] == prompt
    assert len(load_prompts([record], allow_unseen_columns=True)) == 1
    assert len(load_prompts([record | {"prompt": prompt}])) == 1


def test_a_stored_job_goes_on_as_it_began():
    assert converted({"data": "mmlu.jsonl"})["allow_unseen_columns"]


CHAT = [{"role": "user", "content": "Solve: 1 + 1"}, {"role": "assistant", "content": "It is 2."}]
CALL = {"name": "add", "arguments": {"a": 1}}
SHARED = [
    {"from": "human", "value": "Add."},
    {"from": "function_call", "value": json.dumps(CALL)},
    {"from": "observation", "value": "2"},
    {"from": "gpt", "value": "It is 2."},
]


@pytest.mark.parametrize(
    ("record", "prompt", "answer"),
    [
        ({"question": "q", "solution": ["Since..."], "final_answer": ["$2$"]}, "q", ["$2$"]),
        ({"query": "q", "answers": "[1]"}, "q", "[1]"),
        ({"problem": "1 + 1", "messages": CHAT, "solution": "So", "answer": "2"}, CHAT[:1], "2"),
        ({"problem": "q", "question": "q", "answer": 2}, "q", 2),
        ({"question": "Is 3 + 4 odd?", "a": 3, "b": 4, "answer": "yes"}, "Is 3 + 4 odd?", "yes"),
        ({"conversations": SHARED[:2]}, [{"role": "user", "content": "Add."}], [CALL]),
        (
            {"conversations": SHARED, "system": "Be exact."},
            [
                {"role": "system", "content": "Be exact."},
                {"role": "user", "content": "Add."},
                {
                    "role": "assistant",
                    "content": "",
                    "tool_calls": [{"type": "function", "function": CALL}],
                },
                {"role": "tool", "name": "add", "content": "2"},
            ],
            "It is 2.",
        ),
    ],
)
def test_the_prompt_and_the_answer_are_found(record, prompt, answer):
    (row,) = load_prompts([record])
    assert (row["prompt"], row["answer"]) == (prompt, answer)


def test_an_image_stands_at_its_mark():
    prompt = [{"role": "user", "content": "Is <image>\nlike <image>?"}]
    (message,), sources = images.in_row(prompt, {"image_path": ["a.png", "b.png"]})
    assert [part.get("text") for part in message["content"]] == ["Is ", None, "like ", None, "?"]
    assert sources == ["a.png", "b.png"]


def workbook(path, rows, merged=()):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["prompt", "answer", "note"], *rows]:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path / "rows.xlsx")
    return path / "rows.xlsx"


@pytest.mark.parametrize(
    ("rows", "merged", "expected"),
    [
        ([["a", 1], ["b", None], ["c", 3]], ["B2:B3"], ["a1", "b1", "c3"]),
        ([["a", 1, "#N/A"], ["b", 2, "=1+1"]], [], ["a1", "b2"]),
        ([["a", 1], ["b", 2], ["All of them", "=SUM(B2:B3)"]], [], ["a1", "b2"]),
        ([["Total", "Summe"]], [], ["TotalSumme"]),
    ],
)
def test_a_workbook_reads_as_it_looks(tmp_path, rows, merged, expected):
    loaded = load_prompts(workbook(tmp_path, rows, merged))
    assert [row["prompt"] + row["answer"] for row in loaded] == expected


@pytest.mark.parametrize(
    ("rows", "merged", "cause"),
    [
        ([["a", "#N/A"]], [], "row 2: the cell under 'answer' holds a spreadsheet's error, #N/A"),
        ([["a", 1], ["b", "=1+1"]], [], "row 3: the cell under 'answer' is a formula with no"),
        ([["Part one"], ["a", 1]], ["A2:C2"], "row 2: the cell under 'answer' is merged"),
        ([["a", 1], ["Total", 1]], [], "row 3: this last row looks like a total"),
    ],
)
def test_a_cell_that_is_no_answer_is_named(tmp_path, rows, merged, cause):
    with pytest.raises(ValueError, match=cause):
        load_prompts(workbook(tmp_path, rows, merged))


def test_a_csv_from_a_spreadsheet_has_the_same_faults(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\na,#DIV/0!\n")
    with pytest.raises(ValueError, match="line 2: the cell under 'answer' holds"):
        load_prompts(tmp_path / "rows.csv")


def write_huge(file, start, end):
    file.write(start)
    for _ in range(150):
        file.write(b"a" * 2**20)
    file.write(end)


def huge_json(folder):
    with gzip.open(folder / "rows.json.gz", "wb", compresslevel=1) as file:
        write_huge(file, b'[{"prompt": "', b'"}]')
    return folder / "rows.json.gz"


def huge_workbook(folder):
    small = zipfile.ZipFile(workbook(folder, [["HERE", 1]]))
    with (
        small,
        zipfile.ZipFile(folder / "big.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as big,
    ):
        for name in small.namelist():
            start, here, end = small.read(name).partition(b"HERE")
            with big.open(name, "w") as file:
                write_huge(file, start, end) if here else file.write(start)
    return folder / "big.xlsx"


def huge_parquet(folder):
    table = pytest.importorskip("pyarrow").table({"prompt": ["a" * 2**26]})
    pytest.importorskip("pyarrow.parquet").write_table(table, folder / "rows.parquet")
    return folder / "rows.parquet"


@pytest.mark.parametrize("make", [huge_json, huge_workbook, huge_parquet])
def test_a_small_file_that_unpacks_to_a_huge_cell_is_refused_unread(tmp_path, make):
    path = make(tmp_path)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{path.name}.* more than"):
            load_prompts(path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_aliases_of_aliases_are_refused_and_a_few_are_not(tmp_path):
    def levels(count):
        lines = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, count)]
        (tmp_path / "run.yaml").write_text("\n".join(["a0: &a0 [x]", *lines]))
        return tmp_path / "run.yaml"

    assert files.read(levels(2))["a1"] == [["x"]] * 9
    with pytest.raises(ValueError, match=r"run\.yaml cannot be read: with its aliases"):
        files.read(levels(11))
