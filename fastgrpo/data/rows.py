"""From a file or a Hub data set to rows whose prompt is in `prompt`, and whose answer, if any, is in `answer`."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fastgrpo.data.files import SUFFIXES, Record, read_records

Row = dict[str, Any]

_PROMPT_NAMES = ("prompt", "question", "problem", "instruction", "query", "input", "messages")
_ANSWER_NAMES = ("answer", "solution", "ground_truth", "target")


def load_rows(
    source: str, *, split: str = "train", prompt_column: str | None = None, answer_column: str | None = None
) -> list[Row]:
    """`source` is a file, or a Hub name with an optional subset, as in `openai/gsm8k:main`. Other columns are kept."""
    prompt_names = (prompt_column,) if prompt_column else _PROMPT_NAMES
    answer_names = (answer_column,) if answer_column else _ANSWER_NAMES
    path = Path(source).expanduser()
    if path.is_file():
        records = read_records(path, lambda cells: _find(cells, prompt_names) is not None)
    elif path.suffix.lower() in SUFFIXES:
        raise FileNotFoundError(f"There is no file at {source!r}. Check the path.")
    else:
        records = _hub_records(source, split)

    rows = []
    for place, record in records:
        if not isinstance(record, Mapping):
            raise ValueError(f'{place}: found {record!r:.60}. Each record must be an object, like {{"prompt": "..."}}.')
        prompt, answer = _find(record, prompt_names), _find(record, answer_names)
        if prompt is None or (answer_column and answer is None):
            wanted, flag = (prompt_names, "--prompt-column") if prompt is None else (answer_names, "--answer-column")
            raise ValueError(
                f"{place}: none of the columns {list(record)} is {' or '.join(wanted)}. Name one with {flag}."
            )
        _check_prompt(place, record[prompt])
        rows.append({**record, "prompt": record[prompt]} | ({} if answer is None else {"answer": record[answer]}))
    if not rows:
        raise ValueError(f"{source} has no rows. It needs at least one prompt.")
    return rows


def as_chat(rows: Iterable[Row], system_prompt: str | None) -> list[Row]:
    """Each plain prompt as a user's message. A conversation that has its own system message keeps it."""

    def conversation(prompt: Any) -> list[Any]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        needs_system = system_prompt and messages[0]["role"] != "system"
        return [{"role": "system", "content": system_prompt}, *messages] if needs_system else messages

    return [row | {"prompt": conversation(row["prompt"])} for row in rows]


def _find(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """The column for the first of `names` that has one, whatever its case."""
    columns = list(columns)
    folded = {column.strip().casefold(): column for column in columns}
    return next(
        (name if name in columns else folded[name.casefold()] for name in names if name.casefold() in folded), None
    )


def _check_prompt(place: str, prompt: object) -> None:
    if isinstance(prompt, str) and prompt.strip():
        return
    if (
        isinstance(prompt, list)
        and prompt
        and all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in prompt)
    ):
        return
    raise ValueError(
        f"{place}: the prompt is {prompt!r:.60}. It must be text, or a list of messages with role and content."
    )


def _hub_records(source: str, split: str) -> Iterator[Record]:
    import datasets

    name, subset = (source, "") if Path(source).is_dir() else source.partition(":")[::2]
    try:
        dataset = datasets.load_dataset(name, subset or None, split=split)
    except Exception as error:
        raise ValueError(
            f"{source!r} is not a file, and loading it as a data set failed: {error}\n"
            "Give a file, or a Hub name with its subset if it has several, like openai/gsm8k:main."
        ) from error
    return ((f"{source}, row {number}", row) for number, row in enumerate(dataset, 1))
