"""Loads a vision model's processor, even without torchvision, which only videos need."""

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
        own = _read_settings(Path(folder, "video_preprocessor_config.json"))
        whole = _read_settings(Path(folder, "processor_config.json"))
        return cls(whole.get("video_processor", own))

    def to_dict(self) -> dict[str, Any]:
        return self.settings


def _read_settings(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    return json.loads(path.read_bytes())


def load_processor(folder: Path | str, *, trust_remote_code: bool) -> ProcessorMixin:
    def loader(theirs: Any, mapping: Any, kind: str) -> Any:
        if kind == "video_processor":
            return _NoVideos
        return theirs(mapping, kind)

    def check(theirs: Any, processor: Any, name: str, part: Any) -> Any:
        if isinstance(part, _NoVideos):
            return _NoVideos
        return theirs(processor, name, part)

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
