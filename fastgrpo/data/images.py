"""Finds a row's images, in a column or in its messages, and opens them. An address is fetched only if asked for."""

import base64
import io
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastgrpo.data import chats
from fastgrpo.util.text import quoted

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 8192 * 8192
_COLUMNS = ("images", "image")
_MOST_FETCHED_BYTES = 64 * 2**20
_FETCH_SECONDS = 30
_KINDS = ("image", "image_url")  # of a message's parts
_SOURCE_KEYS = ("image", "image_url", "path", "url", "base64")
_ADDRESS = re.compile(r"\s*https?://", re.IGNORECASE)
_FILE_NAME = re.compile(r".{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?)\s*", re.IGNORECASE)


def column_names(names: Iterable[str]) -> list[str]:
    """Those of `names` that hold images, whatever their case and the spaces around them."""
    return [name for wanted in _COLUMNS for name in names if str(name).strip().casefold() == wanted]


def overlooked_columns(columns: Mapping[str, Any]) -> list[str]:
    """The columns that seem to hold images, though the model is not shown them, such as `image_path`."""

    def seems_one(value: Any) -> bool:
        if isinstance(value, str):
            return bool(_FILE_NAME.fullmatch(value)) or value.startswith("data:image/")
        return type(value).__module__.startswith("PIL.")

    others = {name: value for name, value in columns.items() if name not in ("prompt", "answer")}
    return [
        name for name, value in others.items() if any(map(seems_one, in_columns({"image": value})))
    ]


def in_columns(columns: Mapping[str, Any]) -> list[Any]:
    """A table's cell may hold a list as text, and an empty cell holds no image."""
    for value in (columns[name] for name in column_names(columns)):
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = chats.from_cell(value) if isinstance(chats.from_cell(value), list) else value
        is_list = isinstance(value, list | tuple) or (
            isinstance(value, np.ndarray) and value.dtype == object
        )
        listed: Any = value if is_list else [value]
        if found := list(filter(_is_given, listed)):
            return found
    return []


def has_images(content: Any, columns: Mapping[str, Any]) -> bool:
    return bool(in_columns(columns)) or any(_is_image(part) for part in _parts(content))


def in_row(content: Any, columns: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The prompt with a bare `{"type": "image"}` for each image, and the images in that order.

    As in TRL, the column's images fill the parts that have none. Without such parts, they open the first user message.
    """
    listed, sources = in_columns(columns), []
    if isinstance(content, str):
        return content, listed
    messages = [{**message, "content": _as_parts(message.get("content"))} for message in content]
    places = sum(_is_image(part) and _source(part) is None for part in _parts(messages))
    if listed and not places:
        first = next((message for message in messages if message["role"] == "user"), messages[-1])
        first["content"] = [*({"type": "image"} for _ in listed), *first["content"]]
    elif places != len(listed):
        raise ValueError(
            f"the prompt has places for {places} images, and the row has {len(listed)}. "
            "Give one for each place, in a column named image or images."
        )
    unused = iter(listed)
    for message in messages:
        sources += [
            next(unused) if _source(x) is None else _source(x)
            for x in message["content"]
            if _is_image(x)
        ]
        # A data set gives every part every key, and some templates take any part with the key "image" for one.
        filled = (
            {key: value for key, value in part.items() if value is not None}
            for part in message["content"]
        )
        message["content"] = [{"type": "image"} if _is_image(part) else part for part in filled]
    return messages, sources


def with_paths_from(folder: Path, row: dict[str, Any]) -> dict[str, Any]:
    """A data file's row, with each relative path that leads to a file from `folder` made absolute."""

    def resolved(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # macOS takes an accented letter as one character or as two, where Linux sees different names.
        names = (
            value.strip(),
            *(unicodedata.normalize(form, value.strip()) for form in ("NFC", "NFD")),
        )
        return next((str(folder / x) for x in names if os.path.isfile(folder / x)), value)  # noqa: PTH113  (It never raises.)

    for part in filter(_is_image, _parts(row["prompt"])):
        holder = part["image_url"] if isinstance(part.get("image_url"), dict) else part
        holder.update({key: resolved(holder[key]) for key in _SOURCE_KEYS if key in holder})
    for name in [name for name in column_names(row) if in_columns({name: row[name]})]:
        paths, is_one = (
            [*map(resolved, in_columns({name: row[name]}))],
            in_columns({name: row[name]})[0] is row[name],
        )
        row[name] = paths[0] if is_one else paths
    return row


def fetched(source: Any, *, allowed: bool) -> Any:
    """The bytes at an address. Any other source is returned as it is."""
    address: Any = (
        (source.get("bytes") or source.get("path")) if isinstance(source, Mapping) else source
    )
    if not is_address(address):
        return source
    if not allowed:
        raise ValueError(
            f"the image {quoted(address):.200} is an address, which fastgrpo does not fetch unless you ask. "
            "Download it and give its path, or set fetch_images=True (--fetch-images)."
        )
    import requests  # Only now, so that `make gpu-check` does without it.

    try:
        with requests.get(address.strip(), timeout=_FETCH_SECONDS, stream=True) as response:
            response.raise_for_status()
            data = response.raw.read(_MOST_FETCHED_BYTES + 1, decode_content=True)
    except Exception as error:  # noqa: BLE001  (Reading the body raises urllib3's errors.)
        raise ValueError(
            f"the image {quoted(address):.200} could not be fetched ({error})."
        ) from None
    if len(data) > _MOST_FETCHED_BYTES:
        raise ValueError(
            f"the image {quoted(address):.200} is over {_MOST_FETCHED_BYTES >> 20} MiB. Scale it down."
        )
    return data


def is_address(source: object) -> bool:
    return isinstance(source, str) and bool(_ADDRESS.match(source))


def open_image(source: Any) -> "Image":
    """In RGB as a viewer shows it: upright, and with anything transparent on white."""
    with opened(source) as image:
        from PIL import Image, ImageOps

        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(
                Image.new("RGBA", image.size, "white"), image.convert("RGBA")
            )
        return image.convert("RGB")


@contextmanager
def opened(source: Any) -> Iterator["Image"]:
    """The image with only its header read. Whatever goes wrong with it inside the block becomes a ValueError."""
    try:
        from PIL import Image
    except ImportError:
        raise ImportError("Images need Pillow. Run `pip install pillow`.") from None
    if isinstance(source, Mapping):  # as `datasets` and Parquet store an image
        source = source.get("bytes") or source.get("path")
    is_inline = isinstance(source, str) and source.startswith("data:")
    is_path = isinstance(source, str | os.PathLike) and not is_inline
    name = f"the image {quoted(str(source)):.200}" if is_path else "an image"
    if not isinstance(source, str | os.PathLike | bytes | np.ndarray | Image.Image):
        raise ValueError(
            f"an image is a {type(source).__name__}. Give a path, a file's bytes or a PIL image."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            data: Any = base64.b64decode(str(source).partition(",")[2]) if is_inline else source
            if isinstance(data, np.ndarray | Image.Image):
                image = Image.fromarray(data) if isinstance(data, np.ndarray) else data
            else:
                image = Image.open(Path(data).expanduser() if is_path else io.BytesIO(data))
        try:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
        finally:
            if image is not source:
                image.close()
    except Image.DecompressionBombError:
        raise ValueError(f"{name} has over {MOST_PIXELS:,} pixels. Scale it down.") from None
    except FileNotFoundError:
        raise ValueError(
            f"{name} does not exist. In a data file, a path starts from that file's folder."
        ) from None
    except (OSError, ValueError, SyntaxError, TypeError) as error:
        raise ValueError(
            f"{name} cannot be read ({error}). Save it again as PNG or JPEG."
        ) from None


def as_data_uri(image: "Image", kind: str = "png") -> str:
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _parts(content: Any) -> list[Any]:
    lists = () if isinstance(content, str) else (message.get("content") for message in content)
    return [part for parts in lists if isinstance(parts, list | tuple) for part in parts]


def _as_parts(content: Any) -> Sequence[Mapping[str, Any]]:
    parts = content if isinstance(content, list | tuple) else [content or ""]
    return [
        part if isinstance(part, Mapping) else {"type": "text", "text": str(part)} for part in parts
    ]


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


def _source(part: Mapping[str, Any]) -> Any:
    key = next((key for key in _SOURCE_KEYS if _is_given(part.get(key))), None)
    source = key and part[key]
    if key == "base64" and not str(source).startswith("data:"):
        return f"data:,{source}"
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def _is_given(value: object) -> bool:
    """pandas marks an empty cell with NaN."""
    return not (
        value is None or isinstance(value, float) or (isinstance(value, str) and not value.strip())
    )
