"""Loads a vision model's processor, also without torchvision. Only its part for videos needs that library."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoProcessor, ProcessorMixin, processing_utils
from transformers.utils import PushToHubMixin, is_torchvision_available

from fastgrpo.patches.attributes import wrapped
from fastgrpo.patches.loading import without_mistral_format


@dataclass
class _NoVideos(PushToHubMixin):
    """Stands in for the video processor, and keeps its settings so that they are saved again."""

    settings: dict[str, Any]
    _auto_class = None

    @classmethod
    def from_pretrained(cls, folder: str, **_: Any) -> "_NoVideos":
        paths = (
            Path(folder, "video_preprocessor_config.json"),
            Path(folder, "processor_config.json"),
        )
        own, whole = (json.loads(path.read_bytes() if path.exists() else "{}") for path in paths)
        return cls(whole.get("video_processor", own))

    def to_dict(self) -> dict[str, Any]:
        return self.settings


def load_processor(folder: Path | str, *, trust_remote_code: bool) -> ProcessorMixin:
    def loader(theirs: Any, mapping: Any, kind: str) -> Any:
        return _NoVideos if kind == "video_processor" else theirs(mapping, kind)

    def check(theirs: Any, processor: Any, name: str, part: Any) -> Any:
        return _NoVideos if isinstance(part, _NoVideos) else theirs(processor, name, part)

    with ExitStack() as stack:
        loaders = getattr(processing_utils, "MODALITY_TO_AUTOPROCESSOR_MAPPING", None)
        if loaders is not None and not is_torchvision_available():
            stack.enter_context(wrapped(type(loaders), "__getitem__", loader))
            stack.enter_context(wrapped(ProcessorMixin, "check_argument_for_proper_class", check))
        options = without_mistral_format(trust_remote_code=trust_remote_code)
        try:
            return AutoProcessor.from_pretrained(str(folder), **options)
        except ModuleNotFoundError as error:  # transformers' own message names only the processor.
            if getattr(error.__cause__, "name", None) != "torchvision":
                raise
            raise ImportError(
                "This model's processor needs torchvision. Run `pip install torchvision`."
            ) from error
