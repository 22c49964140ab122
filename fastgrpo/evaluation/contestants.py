"""The models that `evaluate` scores: the trained one, and those that it is compared with."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from peft import PeftConfig, PeftModel
from torch import nn

from fastgrpo.data.rows import findable
from fastgrpo.methods import load_lora, using_adapter
from fastgrpo.policy import adapters, note, warm_weights
from fastgrpo.policy.loading import bits_as_saved, check_name, load
from fastgrpo.policy.policy import Policy
from fastgrpo.policy.precision import bits_of
from fastgrpo.runs import result
from fastgrpo.runs.run import Run
from fastgrpo.util.text import printable

logger = logging.getLogger(__name__)

Folder = str | os.PathLike[str]
# Inside its block, the policy that it gives has that model's weights.
Contestant = Callable[[], AbstractContextManager[Policy]]


def contestants(
    model: nn.Module, policy: Policy, warm_start: Folder | None, against: Folder | nn.Module | None
) -> dict[str, Contestant]:
    """Under `Evaluation`'s names. The base model comes first."""
    as_it_is: Contestant = partial(_as_it_is, policy)
    found = {"base": as_it_is}
    if isinstance(model, PeftModel):
        found = {"base": partial(_with_adapter, model, policy, None), "adapter": as_it_is}
    elif _has_a_base_elsewhere(policy.run):
        job = policy.run.job
        base = partial(_loaded, job["model"], policy, job.get("revision"))
        found = {"base": base, "adapter": as_it_is}

    if warm_start is not None:
        found["warm_start"] = partial(_with_adapter, model, policy, load_lora(model, warm_start))
    elif warm_weights.are_usable(policy):
        found["warm_start"] = partial(_as_warmed_up, policy)

    if isinstance(against, nn.Module):
        found["against"] = partial(_as_it_is, Policy.of(against))
    elif against is not None:
        found["against"] = _from_files(os.path.expanduser(against), model, policy)  # noqa: PTH111
    return found


def trained_prompts(against: Folder | nn.Module | None) -> set[str]:
    if isinstance(against, nn.Module):
        return Policy.of(against).run.prompts
    return Run.read(Path(against).expanduser()).prompts if against else set()


def _has_a_base_elsewhere(run: Run) -> bool:
    """For a model that was trained whole."""
    if not (run.step and run.job.get("model")):
        return False
    try:
        check_name(run.job["model"])
    except FileNotFoundError as error:
        logger.warning("fastgrpo: the model is scored without its base. %s", printable(str(error)))
        return False
    return True


def _from_files(name: str, model: nn.Module, policy: Policy) -> Contestant:
    check_name(name)
    folder = Path(result.openable(name))
    if isinstance(model, PeftModel) and _shares_the_base(folder, model, policy):
        return partial(_with_adapter, model, policy, load_lora(model, folder))
    return partial(_loaded, name, policy, None)


def _shares_the_base(folder: Path, model: PeftModel, policy: Policy) -> bool:
    """If so, the adapter in `folder` needs no second copy of the base model."""
    if not (folder / "adapter_config.json").exists():
        return False
    config = PeftConfig.from_pretrained(str(folder))
    own = model.active_peft_config
    noted = note.read(folder)
    return (
        findable(str(config.base_model_name_or_path)) == findable(policy.model.name_or_path)
        and config.revision == own.revision
        and noted.get("base_bits") == bits_of(model)
        and noted.get("vocab_size") == policy.model.config.get_text_config().vocab_size
        and adapters.change_of_base(config) == adapters.change_of_base(own)
    )


def _as_it_is(policy: Policy) -> AbstractContextManager[Policy]:
    return nullcontext(policy)


@contextmanager
def _with_adapter(model: nn.Module, policy: Policy, request: object) -> Iterator[Policy]:
    with using_adapter(model, request):
        yield policy


@contextmanager
def _as_warmed_up(policy: Policy) -> Iterator[Policy]:
    with warm_weights.swapped_in(policy):
        yield policy


@contextmanager
def _loaded(name: str, like: Policy, revision: str | None) -> Iterator[Policy]:
    gc.collect()  # An earlier one may still hold the device's memory.
    hub = {"trust_remote_code": False, "revision": revision}
    model = load(
        name,
        max_seq_length=like.max_seq_length,
        dtype=None if like.is_bf16_for_speed else like.dtype,
        bits=bits_as_saved(name, hub, bits_of(like.model)),
        device=like.device,
        hub=hub,
    )
    yield Policy.of(model)
