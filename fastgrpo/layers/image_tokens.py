"""Images travel inside a prompt's token ids: each placeholder knows which images it stands for.

A placeholder is still its id to a tokenizer or a tensor. But it equals only a placeholder for the
same place in the same images. So whatever shares work between equal tokens, as packing and the KV
cache do, never mixes two images up.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Images:
    """All of a prompt's images.

    `sources` are opened again when they are needed, so that a path takes no memory.
    """

    digest: str  # of the pixels, and of the processor's settings
    sources: tuple[Any, ...] = field(compare=False, repr=False)
    # A prompt that holds them, before the processor has expanded it.
    text: str = field(compare=False, repr=False)


class ImageToken(int):
    """Placeholder number `index` of `images`. It sorts after a plain token with the same id."""

    images: Images
    index: int

    def __new__(cls, token: int, images: Images, index: int) -> "ImageToken":
        self = super().__new__(cls, token)
        self.images = images
        self.index = index
        return self

    def __getnewargs__(self) -> tuple[int, Images, int]:  # type: ignore[override]
        return int(self), self.images, self.index

    def __repr__(self) -> str:
        return f"<{self.images.digest[:8]}:{self.index}>"

    def __hash__(self) -> int:
        return hash(_key(self))

    def __eq__(self, other: object) -> bool:
        return _key(self) == _key(other)

    def __ne__(self, other: object) -> bool:
        return _key(self) != _key(other)

    def __lt__(self, other: int) -> bool:
        return _key(self) < _key(other)

    def __gt__(self, other: int) -> bool:
        return _key(self) > _key(other)


def _key(token: Any) -> tuple[Any, ...]:
    if isinstance(token, ImageToken):
        return int(token), token.images.digest, token.index
    return (token,)


def last_image_token(ids: Sequence[int]) -> ImageToken | None:
    for token in reversed(ids):
        if isinstance(token, ImageToken):
            return token
    return None


def images_of(ids: Sequence[int]) -> Images | None:
    token = last_image_token(ids)
    return None if token is None else token.images


def marked(ids: Iterable[int], places: Iterable[int], images: Images) -> tuple[int, ...]:
    """`ids`, with the tokens at `places` standing for `images`."""
    tokens = list(ids)
    for index, place in enumerate(places):
        tokens[place] = ImageToken(tokens[place], images, index)
    return tuple(tokens)


class AfterImage(NamedTuple):
    """A place in a forward pass, and the latest placeholder of its sequence."""

    place: int
    token: ImageToken
    is_own: bool  # whether that placeholder is the place's own token


def after_images(pieces: Iterable[tuple[Sequence[int], range, int]]) -> list[AfterImage]:
    """The places in a forward pass that hold or follow an image.

    Each piece is a sequence, those of its positions that the pass runs, and the place of the first.
    """
    found = []
    for ids, positions, first in pieces:
        if ImageToken not in map(type, ids):
            continue
        latest = last_image_token(ids[: positions.start])
        for place, token in enumerate(ids[positions.start : positions.stop], first):
            if isinstance(token, ImageToken):
                latest = token
            if latest is not None:
                found.append(AfterImage(place, latest, is_own=latest is token))
    return found
