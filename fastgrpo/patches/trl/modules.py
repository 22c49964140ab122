"""Imports TRL's modules, also beside a transformers or a vLLM that is newer than they expect."""

import importlib
import importlib.util
import inspect
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import get_worker_info
from transformers import PretrainedConfig, PreTrainedModel, Trainer, trainer_utils

from fastgrpo.kernels.selfcheck import NotNeeded
from fastgrpo.patches.attributes import replaced

logger = logging.getLogger(__name__)

_GRPO = "trl.trainer.grpo_trainer"
_ONLINE_DPO = ("trl.experimental.online_dpo.online_dpo_trainer", "trl.trainer.online_dpo_trainer")


def load(name: str) -> Any:
    if importlib.util.find_spec("trl") is None:
        raise NotNeeded("TRL is not installed")
    return importlib.import_module(name)


def grpo() -> Any:
    return load(_GRPO)


def is_first_release() -> bool:
    """TRL 0.14 samples and scores inside `compute_loss`, out of our reach, and cannot evaluate."""
    return not grpo().GRPOTrainer.prediction_step.__module__.startswith("trl.")


def skip_on_first_release() -> None:
    if is_first_release():
        raise NotNeeded("TRL 0.14 has no method that this patch could wrap")


def sft() -> Any:
    return load("trl.trainer.sft_trainer")


def package_flags() -> AbstractContextManager[None]:
    """Fix older TRL's `*_available` flags.

    transformers 5 returns a tuple for each, which TRL always reads as true.
    """
    utilities = load("trl.import_utils")
    flags = {}
    for name, value in vars(utilities).items():
        if name.endswith("_available") and isinstance(value, tuple):
            flags[name] = value[0]
    if not flags:
        raise NotNeeded("TRL reads the package flags correctly")
    return replaced(utilities, **flags)


@contextmanager
def unusable_vllm_hidden() -> Iterator[None]:
    """Hide vLLM from TRL if TRL's trainer cannot be imported because a name in vLLM has moved."""
    utilities = load("trl.import_utils")
    if not utilities.is_vllm_available():
        raise NotNeeded("vLLM is not installed")
    try:
        grpo()
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        cause = error
    else:
        raise NotNeeded("TRL can import this vLLM")
    with _replaced_in_trl("is_vllm_available", lambda *_, **__: False):
        grpo()
    logger.warning(
        "fastgrpo: TRL cannot import this vLLM (%s), so it can sample only through fastgrpo.", cause
    )
    yield


@contextmanager
def removed_attributes() -> Iterator[None]:
    """Restore `warnings_issued` and `use_apex`, which older TRL uses and transformers 5 removed."""
    load("trl")

    class Probe(PreTrainedModel):
        """transformers notes a new model's abilities on its class.

        If the probe were a plain `PreTrainedModel`, every model would inherit that note.
        """

    if hasattr(Probe(PretrainedConfig()), "warnings_issued"):
        raise NotNeeded("transformers still has these attributes")
    with replaced(PreTrainedModel, warnings_issued={}), replaced(Trainer, use_apex=False):
        yield


def seed_worker_bound() -> AbstractContextManager[None]:
    """transformers 4.52 gave `seed_worker` two more arguments, which some of TRL's loaders omit."""
    grpo()
    if "rank" not in inspect.signature(trainer_utils.seed_worker).parameters:
        raise NotNeeded("seed_worker takes one argument")
    _try_online_dpo()
    return _replaced_in_trl("seed_worker", seed_worker)


def seed_worker(worker_id: int, num_workers: int | None = None, rank: int | None = None) -> None:
    if num_workers is None:
        worker = get_worker_info()
        if worker:
            num_workers = worker.num_workers
    if rank is None:
        if torch.distributed.is_initialized():
            rank = torch.distributed.get_rank()
        else:  # A spawned worker has its parent's environment, but not its process group.
            rank = int(os.environ.get("RANK", 0))
    trainer_utils.seed_worker(worker_id, num_workers, rank)


def _try_online_dpo() -> None:
    """Import TRL's online DPO trainer, so that it gets patched.

    If its extra packages are missing, it cannot be in use.
    """
    for name in _ONLINE_DPO:
        with suppress(ImportError, RuntimeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            importlib.import_module(name)
            return


@contextmanager
def _replaced_in_trl(attribute: str, value: object) -> Iterator[None]:
    """Replace `attribute` in each of TRL's imported modules that holds its own reference to it."""
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("trl.") and module and attribute in vars(module):
                stack.enter_context(replaced(module, **{attribute: value}))
        yield
