"""The records of a file, a data set's folder or a Hub data set, one at a time."""

import inspect
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from fastgrpo.data import json_records, tables
from fastgrpo.text import as_cause, without_tokens

# A record's location, such as "data.csv, line 3", and the record.
Record = tuple[str, Any]

_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}
_TEXT = (".jsonl", ".ndjson", ".json", *_DELIMITERS)
_SUFFIXES = (*_TEXT, ".parquet")
_PARQUET_ROWS = 256


def read_records(source: str, split: str, is_header: tables.IsHeader) -> Iterator[Record]:
    path = Path(source).expanduser()
    if path.is_file():
        return _file(path, path.suffix.lower(), is_header)
    if path.suffix.lower() in _SUFFIXES and not path.is_dir():
        raise FileNotFoundError(f"There is no file at {source!r}. Check the path.")
    return _data_set(source, split, is_header)


def _file(path: Path, suffix: str, is_header: tables.IsHeader) -> Iterator[Record]:
    if suffix not in _SUFFIXES:
        raise ValueError(f"{path} is not a kind of file that fastgrpo reads. Save it as one of {', '.join(_SUFFIXES)}.")
    if suffix == ".parquet":
        return _parquet(path)
    return tables.read(path, _DELIMITERS[suffix], is_header) if suffix in _DELIMITERS else json_records.read(path)


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(_PARQUET_ROWS, use_threads=False) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is not a valid Parquet file ({error}). Export it again.") from None


def _data_set(source: str, split: str, is_header: tables.IsHeader) -> Iterator[Record]:
    try:
        files, rows = _opened(source, split)
    except Exception as error:  # noqa: BLE001
        raise ValueError(
            f"{source!r} is not a file, and loading it as a data set failed: {without_tokens(str(error))}\n"
            "Give a file, or a Hub name with its subset if it has several, like openai/gsm8k:main."
        ) from as_cause(error)
    for path, suffix in files:
        yield from _file(path, suffix, is_header)
    yield from ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


def _opened(source: str, split: str) -> tuple[list[tuple[Path, str]], Any]:
    """Returns the split's text files and suffixes, or else its rows. We parse text: `datasets` would read 007 as 7."""
    import datasets

    folder = Path(source).expanduser()
    if (folder / "dataset_dict.json").exists():
        return [], datasets.load_from_disk(str(folder))[split]
    if (folder / "state.json").exists():
        return [], datasets.load_from_disk(str(folder))

    name, subset = (str(folder), "") if folder.is_dir() else source.partition(":")[::2]
    # Older releases of `datasets` would offer to run the data set's own script, so refuse in advance.
    runs_scripts = "trust_remote_code" in inspect.signature(datasets.load_dataset_builder).parameters
    options = {"trust_remote_code": False} if runs_scripts else {}
    builder = datasets.load_dataset_builder(name, subset or None, **options)
    addresses = list((builder.config.data_files or {}).get(split, ()))
    suffixes = [PurePosixPath(address).suffix.lower() for address in addresses]
    if addresses and set(suffixes) <= set(_TEXT) and not getattr(builder.config, "field", None):
        paths = map(Path, datasets.DownloadManager().download(addresses))
        return list(zip(paths, suffixes, strict=True)), ()
    builder.download_and_prepare()
    return [], builder.as_dataset(split)
