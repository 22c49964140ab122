"""Digests that say whether two rows have the same prompt, whatever its case or spacing."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from fastgrpo.data import images


def prompt_key(row: Mapping[str, Any]) -> bytes:
    """System messages do not count. An image counts by its pixels, since its path may change."""
    prompt = row["prompt"]
    pictures: list[Any] = []
    if images.has_images(prompt, row):
        prompt, pictures = images.in_row(prompt, row)
    key = hashlib.blake2b(_words(_texts(prompt, of_the_system=False)), digest_size=16)
    for picture in pictures:
        if images.is_address(picture):
            key.update(picture.encode())
        else:
            key.update(images.open_image(picture).tobytes())
    return key.digest()


def system_text(row: Mapping[str, Any]) -> bytes:
    return _words(_texts(row["prompt"], of_the_system=True))


def _words(texts: Iterator[str]) -> bytes:
    words = " ".join(texts).casefold().split()
    return " ".join(words).encode(errors="replace")


def _texts(prompt: Any, *, of_the_system: bool) -> Iterator[str]:
    """The pieces of text in a prompt's system messages, or in all its others."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    for message in messages:
        if (message["role"] == "system") != of_the_system:
            continue
        content = message.get("content")
        parts = content if isinstance(content, list) else [content]
        for part in parts:
            if isinstance(part, Mapping):
                yield str(part.get("text", ""))
            else:
                yield str(part)
