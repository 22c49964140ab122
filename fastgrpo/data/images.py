"""Finds a row's images, in a column or in its messages, and opens them.

An image at a web address is fetched only if the user asks for that.
"""

import base64
import io
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fastgrpo.data import chats
from fastgrpo.util.text import quoted

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 8192 * 8192
_COLUMNS = ("images", "image", "image_paths", "image_path", "image_file", "image_url")
_MARK = "<image>"  # LLaVA's, for the place of an image in a text
_MOST_FETCHED_BYTES = 64 * 2**20
_FETCH_SECONDS = 30
_KINDS = ("image", "image_url")  # of a message's parts
_SOURCE_KEYS = ("image", "image_url", "path", "url", "base64")
_ADDRESS = re.compile(r"\s*https?://", re.IGNORECASE)
_FILE_NAME = re.compile(r".{1,300}\.(png|jpe?g|webp|gif|bmp|tiff?)\s*", re.IGNORECASE)


def column_names(names: Iterable[str]) -> list[str]:
    """Those of `names` that hold images, whatever their case and the spaces around them."""
    found = []
    for wanted in _COLUMNS:
        found += [name for name in names if str(name).strip().casefold() == wanted]
    return found


def overlooked_columns(columns: Mapping[str, Any]) -> list[str]:
    """The columns that seem to hold images which the model is not shown, such as `photo`."""
    names = []
    for name, cell in columns.items():
        if name not in ("prompt", "answer") and any(map(_seems_an_image, _in_cell(cell))):
            names.append(name)
    return names


def in_columns(columns: Mapping[str, Any]) -> list[Any]:
    """The images in the first image column that has any."""
    for name in column_names(columns):
        found = _in_cell(columns[name])
        if found:
            return found
    return []


def has_images(content: Any, columns: Mapping[str, Any]) -> bool:
    return bool(in_columns(columns) or _image_parts(content))


def in_row(content: Any, columns: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The prompt with a bare `{"type": "image"}` for each image, and the images in that order.

    As in TRL, the column's images fill the parts that have none. Without such parts, they open the
    first user message.
    """
    listed = in_columns(columns)
    if isinstance(content, str):
        return content, listed
    messages = [{**message, "content": _as_parts(message.get("content"))} for message in content]
    places = sum(_source(part) is None for part in _image_parts(messages))
    if listed and not places:
        for message in messages:
            message["content"] = [x for part in message["content"] for x in _split_at_marks(part)]
        places = sum(_source(part) is None for part in _image_parts(messages))
    if listed and not places:
        first = _first_user_message(messages)
        first["content"] = [{"type": "image"} for _ in listed] + first["content"]
    elif places != len(listed):
        raise ValueError(
            f"the prompt has places for {places} images, and the row has {len(listed)}. "
            "Give one for each place, in a column named image or images."
        )

    unused = iter(listed)
    sources = []
    for part in _image_parts(messages):
        source = _source(part)
        if source is None:
            source = next(unused)
        sources.append(source)
    for message in messages:
        message["content"] = [_bare(part) for part in message["content"]]
    return messages, sources


def with_paths_from(folder: Path, row: dict[str, Any]) -> dict[str, Any]:
    """Makes each relative path in a row absolute, if it leads to a file from `folder`."""
    for part in _image_parts(row["prompt"]):
        holder = part
        if isinstance(part.get("image_url"), dict):
            holder = part["image_url"]
        for key in _SOURCE_KEYS:
            if key in holder:
                holder[key] = _resolved(folder, holder[key])
    for name in column_names(row):
        listed = _in_cell(row[name])
        if not listed:
            continue
        if listed[0] is row[name]:  # The cell holds one image, and no list.
            row[name] = _resolved(folder, row[name])
        else:
            row[name] = [_resolved(folder, source) for source in listed]
    return row


def fetched(source: Any, *, allowed: bool) -> Any:
    """The bytes at an address. Any other source is returned as it is."""
    address = _unwrapped(source)
    if not is_address(address):
        return source
    name = f"the image {quoted(address):.200}"
    if not allowed:
        raise ValueError(
            f"{name} is an address, which fastgrpo does not fetch unless you ask. "
            "Download it and give its path, or set fetch_images=True (--fetch-images)."
        )
    import requests  # Only now, so that `make gpu-check` does without it.

    try:
        with requests.get(address.strip(), timeout=_FETCH_SECONDS, stream=True) as response:
            response.raise_for_status()
            data = response.raw.read(_MOST_FETCHED_BYTES + 1, decode_content=True)
    except Exception as error:  # noqa: BLE001  (Reading the body raises urllib3's errors.)
        raise ValueError(f"{name} could not be fetched ({error}).") from None
    if len(data) > _MOST_FETCHED_BYTES:
        raise ValueError(f"{name} is over {_MOST_FETCHED_BYTES >> 20} MiB. Scale it down.")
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
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def opened(source: Any) -> Iterator["Image"]:
    """The image with only its header read.

    Whatever goes wrong with it inside the block becomes a ValueError.
    """
    try:
        from PIL import Image
    except ImportError:
        raise ImportError("Images need Pillow. Run `pip install pillow`.") from None
    source = _unwrapped(source)
    name = "an image"
    if isinstance(source, str | os.PathLike) and not _is_inline(source):
        name = f"the image {quoted(str(source)):.200}"
    if not isinstance(source, str | os.PathLike | bytes | np.ndarray | Image.Image):
        raise ValueError(
            f"an image is a {type(source).__name__}. Give a path, a file's bytes or a PIL image."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            image = _open(source)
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
    file = io.BytesIO()
    image.save(file, kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _open(source: Any) -> "Image":
    from PIL import Image

    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    if _is_inline(source):
        source = base64.b64decode(source.partition(",")[2])
    if isinstance(source, bytes):
        return Image.open(io.BytesIO(source))
    return Image.open(Path(source).expanduser())


def _unwrapped(source: Any) -> Any:
    """`datasets` and Parquet store an image as a dict with its bytes or its path."""
    if isinstance(source, Mapping):
        return source.get("bytes") or source.get("path")
    return source


def _is_inline(source: object) -> bool:
    return isinstance(source, str) and source.startswith("data:")


def _resolved(folder: Path, source: Any) -> Any:
    if not isinstance(source, str):
        return source
    name = source.strip()
    # macOS takes an accented letter as one character or as two, where Linux sees different names.
    for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        if os.path.isfile(folder / spelling):  # noqa: PTH113  (It never raises.)
            return str(folder / spelling)
    return source


def _in_cell(cell: Any) -> list[Any]:
    """A table's cell may hold a list as text, and an empty cell holds no image."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        parsed = chats.from_cell(cell)
        if isinstance(parsed, list):
            cell = parsed
    is_array_of_objects = isinstance(cell, np.ndarray) and cell.dtype == object
    if not (isinstance(cell, list | tuple) or is_array_of_objects):
        cell = [cell]
    return [value for value in cell if _is_given(value)]


def _seems_an_image(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_FILE_NAME.fullmatch(value)) or value.startswith("data:image/")
    return type(value).__module__.startswith("PIL.")


def _first_user_message(messages: list[dict[str, Any]]) -> dict[str, Any]:
    """The last message stands in if none is the user's."""
    for message in messages:
        if message["role"] == "user":
            return message
    return messages[-1]


def _image_parts(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return []
    parts = []
    for message in prompt:
        content = message.get("content")
        if isinstance(content, list | tuple):
            parts += [part for part in content if _is_image(part)]
    return parts


def _as_parts(content: Any) -> list[Mapping[str, Any]]:
    if not isinstance(content, list | tuple):
        content = [content or ""]
    parts = []
    for part in content:
        if isinstance(part, Mapping):
            parts.append(part)
        else:
            parts.append({"type": "text", "text": str(part)})
    return parts


def _split_at_marks(part: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    if _MARK not in str(part.get("text")):
        yield part
        return
    for piece in re.split(f"({_MARK})\n?", part["text"]):
        if piece:
            yield {"type": "image"} if piece == _MARK else {"type": "text", "text": piece}


def _bare(part: Mapping[str, Any]) -> dict[str, Any]:
    """A message's part without its image, and without the keys that have no value.

    A data set gives every part every key, and some templates take any part with the key "image"
    for an image.
    """
    if _is_image(part):
        return {"type": "image"}
    return {key: value for key, value in part.items() if value is not None}


def _is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _KINDS


def _source(part: Mapping[str, Any]) -> Any:
    """The image that a message's part holds, or None if the part only marks a place."""
    for key in _SOURCE_KEYS:
        source: Any = part.get(key)
        if not _is_given(source):
            continue
        if key == "base64" and not str(source).startswith("data:"):
            return f"data:,{source}"
        if isinstance(source, Mapping) and "url" in source:
            return source["url"]
        return source
    return None


def _is_given(value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and not isinstance(value, float)  # pandas fills empty cells with NaN.
