"""The records of a file, a data set's folder or a Hub data set, one at a time."""

import inspect
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any

from fastgrpo.data import json_records, tables, workbooks
from fastgrpo.data.files import DataFile, Record, too_long
from fastgrpo.util.text import as_cause, without_tokens

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_TEXT = (".jsonl", ".ndjson", ".json", *_DELIMITERS)
_SUFFIXES = (*_TEXT, ".txt", ".parquet", ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".xz")
_PARQUET_ROWS = 256


def read_records(source: str, at: Callable[[Path], DataFile]) -> Iterator[Record]:
    """`at` gives a file with the options for reading it."""
    path = Path(source).expanduser()
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        suffix = path.with_suffix("").suffix.lower()
    if path.is_file():
        return _file(at(path), suffix)
    if suffix in _SUFFIXES and not path.is_dir():
        raise FileNotFoundError(f"There is no file at {source!r}. Check the path.")
    return _data_set(source, at)


def _file(file: DataFile, suffix: str) -> Iterator[Record]:
    if suffix not in _SUFFIXES:
        kinds = ", ".join(_SUFFIXES)
        raise ValueError(
            f"{file.path} is not a kind of file that fastgrpo reads. Save it as one of {kinds}."
        )
    if suffix == ".parquet":
        return _parquet(file.path, file.max_characters)
    if suffix == ".xlsx":
        return workbooks.read(file)
    if suffix == ".txt":
        return _plain_text(file)
    if suffix in _DELIMITERS:
        return tables.read(file, _DELIMITERS[suffix])
    if suffix == ".json":
        return json_records.read_document(file)
    return json_records.read_lines(file)


def _plain_text(file: DataFile) -> Iterator[Record]:
    """A prompt on each line.

    A table or JSON that was saved as .txt is read as such, or its answers would be in the prompts.
    """
    first = _first_line(file)
    if re.match(r'[\[\s]*\{\s*"', first) or first in ("[", "{"):
        return json_records.read_document(file)
    if file.is_header(name.strip('"') for name in re.split("[\t,;|]", first)):
        return tables.read(file, _DELIMITERS[".tsv"])
    if "\t" in first:
        raise ValueError(
            f"{file.path} has a tab in its first line, so it may be a table. Name its columns in a "
            "first line, such as prompt and answer, or save it as JSONL."
        )
    return tables.lines_as_prompts(file)


def _first_line(file: DataFile) -> str:
    """The start of the first line that is not blank."""
    for line in file.lines(longest=2**16):
        if line.strip():
            return line.strip()
    return ""


def _parquet(path: Path, max_characters: int) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            _check_texts_fit(file.metadata, path, max_characters)
            batches = file.iter_batches(_PARQUET_ROWS, use_threads=False)
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(
            f"{path} is not a valid Parquet file ({error}). Export it again."
        ) from None


def _check_texts_fit(metadata: Any, path: Path, max_characters: int) -> None:
    """A small file may unpack to gigabytes. A character takes at most four bytes."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for index in range(group.num_columns):
            is_text = metadata.schema.column(index).logical_type.type == "STRING"
            room = 4 * max_characters * group.num_rows + 2**20
            if is_text and group.column(index).total_uncompressed_size > room:
                raise ValueError(f"{path}, in one of its rows: {too_long(max_characters)}")


def is_one_saved_split(source: str) -> bool:
    """Whether it is a folder from `Dataset.save_to_disk`, and not from a `DatasetDict`'s."""
    return (Path(source).expanduser() / "state.json").exists()


def _data_set(source: str, at: Callable[[Path], DataFile]) -> Iterator[Record]:
    split = at(Path(source)).split
    try:
        files, rows = _opened(source, split)
    except Exception as error:  # noqa: BLE001
        raise ValueError(
            f"{source!r} is not a file, and loading it as a data set failed: "
            f"{without_tokens(str(error))}\n"
            "Give a file, or a Hub name with its subset if it has several, like openai/gsm8k:main."
        ) from as_cause(error)
    if is_one_saved_split(source) and split not in ("train", str(rows.split), Path(source).name):
        raise ValueError(
            f"{source} holds a single data set, and no split named {split!r}. To read its rows, "
            "leave the split out. To test on a part of them, use hold_out or --eval-share."
        )
    for path, suffix in files:
        yield from _file(at(path), suffix)
    for number, row in enumerate(rows, 1):
        yield f"{source}, row {number}", row


def _opened(source: str, split: str) -> tuple[list[tuple[Path, str]], Any]:
    """Returns the split's text files with their suffixes, or else its rows.

    Text files are left to our own readers, since `datasets` would read 007 as 7.
    """
    import datasets

    folder = Path(source).expanduser()
    if (folder / "dataset_dict.json").exists():
        return [], datasets.load_from_disk(str(folder))[split]
    if is_one_saved_split(source):
        return [], datasets.load_from_disk(str(folder))

    if folder.is_dir():
        name = str(folder)
        subset = ""
    else:
        name, _, subset = source.partition(":")
    options = {}
    # Older releases of `datasets` would offer to run the data set's own script.
    if "trust_remote_code" in inspect.signature(datasets.load_dataset_builder).parameters:
        options["trust_remote_code"] = False
    builder = datasets.load_dataset_builder(name, subset or None, **options)
    addresses = list((builder.config.data_files or {}).get(split, ()))
    suffixes = [PurePosixPath(address).suffix.lower() for address in addresses]
    if addresses and set(suffixes) <= set(_TEXT) and not getattr(builder.config, "field", None):
        paths = map(Path, datasets.DownloadManager().download(addresses))
        return list(zip(paths, suffixes, strict=True)), ()
    builder.download_and_prepare()
    return [], builder.as_dataset(split)
