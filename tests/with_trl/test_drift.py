"""Each known fault shows on the releases that have it, and on none once TRL is patched."""

import contextlib
import copy
import importlib
import importlib.util
import pickle
import subprocess
import sys
from importlib import metadata

import datasets
import pytest
import torch
import transformers
from packaging.version import Version
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import fastgrpo
from fastgrpo.patches.trl import scoring
from tests import tiny
from tests.training.runs import ROWS, SETTINGS, moved
from tests.with_trl.runs import make, plain_model, trl

TRL, TRANSFORMERS = metadata.version("trl"), metadata.version("transformers")
IS_MIXED = TRL == "0.22.2" and TRANSFORMERS.startswith("5.")
IDS = torch.tensor([[5, 9, 12, 7, 30, 8, 21, 11, 6, 14]] * 4)


def failing(is_affected, error, match):
    return pytest.raises(error, match=match) if is_affected else contextlib.nullcontext()


def test_grpo_with_data_loader_workers(folder_of, tmp_path):
    fastgrpo.patch()
    trainer = make(plain_model(folder_of()), tmp_path, dataloader_num_workers=1)
    assert moved(trainer).any()
    fastgrpo.unpatch()
    with failing(TRL == "0.18.1", TypeError, "'num_workers' and 'rank'"):
        next(iter(trainer.get_train_dataloader()))


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.skipif(Version(TRL) >= Version("1.21"), reason="TRL 1.21 removed online DPO")
def test_online_dpo_with_data_loader_workers(folder_of, tmp_path):
    fastgrpo.patch()
    home = importlib.import_module("trl.experimental.online_dpo") if TRL >= "0.29" else trl()
    shared = {
        name: SETTINGS[name]
        for name in ("max_steps", "save_strategy", "report_to", "use_cpu", "learning_rate")
    }
    args = home.OnlineDPOConfig(
        str(tmp_path), dataloader_num_workers=1, max_new_tokens=4, bf16=False, **shared
    )
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder_of(), num_labels=1
    )
    rewards = {"reward_funcs": judge, "reward_processing_classes": tiny.tokenizer()}
    if TRL < "0.29":
        rewards = {"reward_model": judge, "reward_processing_class": tiny.tokenizer()}
    trainer = home.OnlineDPOTrainer(
        model=plain_model(folder_of()),
        args=args,
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=tiny.tokenizer(),
        **rewards,
    )
    assert moved(trainer).any()
    fastgrpo.unpatch()
    with failing(TRL in ("0.18.1", "0.22.2", "0.29.1"), TypeError, "'num_workers' and 'rank'"):
        next(iter(trainer.get_train_dataloader()))


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def logits(llama):
    """The places for which the head ran, and the keywords that reached the model."""
    seen = {"places": 0, "keywords": set()}
    base = llama.get_base_model()
    base.lm_head.register_forward_hook(
        lambda *call: seen.update(places=seen["places"] + call[2][..., 0].numel())
    )
    base.register_forward_pre_hook(
        lambda _, __, keywords: seen["keywords"].update(keywords), with_kwargs=True
    )
    return seen


def score(trainer, model):
    result = getattr(trainer, scoring._method_name(type(trainer)))(
        model, IDS, torch.ones_like(IDS), 3
    )
    return result if isinstance(result, torch.Tensor) else result[0]


def test_our_scoring_computes_no_logits_and_lets_ddp_average(llama, tmp_path, logits, request):
    trainer, averaged = make(llama, tmp_path), []
    request.getfixturevalue("process_group")
    wrapped = torch.nn.parallel.DistributedDataParallel(llama)
    wrapped.register_comm_hook(
        None, lambda state, bucket: averaged.append(1) or allreduce_hook(state, bucket)
    )
    logits.update(places=0, keywords=set())
    score(trainer, wrapped).sum().backward()
    assert averaged
    assert logits["places"] == 0
    assert logits["keywords"] - {"attention_mask"} == {"input_ids", "position_ids", "use_cache"}


def test_trls_own_scoring_keeps_only_the_completions_logits(llama, tmp_path, logits, request):
    trainer = make(llama, tmp_path)
    scoring.attach(trainer, None)
    request.getfixturevalue("process_group")
    wrapped = torch.nn.parallel.DistributedDataParallel(llama)
    with torch.no_grad():
        logits["places"] = 0
        patched = score(trainer, wrapped)
        assert logits["places"] <= 4 * (3 + 1)
        fastgrpo.unpatch()
        logits["places"] = 0
        torch.testing.assert_close(score(trainer, wrapped), patched)
    # That release calls it num_logits_to_keep, and swallows the other name.
    assert (logits["places"] == IDS.numel()) == (TRANSFORMERS == "4.48.3")


def test_a_model_that_has_no_logits_to_keep(folder_of, tmp_path):
    model = tiny.load(folder_of("gpt2"))
    trainer = make(model, tmp_path)
    scoring.attach(trainer, None)
    torch.testing.assert_close(
        score(trainer, model)[0], tiny.plain_logprobs(model, IDS[0, :-3], IDS[0, -3:])
    )


def test_an_attribute_that_transformers_removed(llama, tmp_path):
    assert moved(make(llama, tmp_path)).any()
    with pytest.raises(AttributeError, match="no_such_thing"):
        _ = llama.no_such_thing
    fastgrpo.unpatch()
    with failing(IS_MIXED, AttributeError, "warnings_issued"):
        make(llama, tmp_path, beta=0.0)


@pytest.mark.slow
@pytest.mark.skipif(
    not IS_MIXED, reason="only an old TRL on transformers 5 misreads its package checks"
)
def test_trl_cannot_be_imported_without_the_shim():
    def ends(code):
        return subprocess.run(
            [sys.executable, "-c", f"{code}from trl import GRPOTrainer"],
            capture_output=True,
            text=True,
        )

    assert "No module named" in ends("").stderr
    assert ends("import fastgrpo; fastgrpo.patch(); ").returncode == 0


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)
def test_a_copy_of_a_trained_model_runs_its_own_weights(llama, tmp_path, clone):
    make(llama, tmp_path).train()
    before, twin = llama.eval()(IDS).logits, clone(llama)
    tiny.warm_up(llama, seed=9)
    assert torch.equal(twin(IDS).logits, before)
    assert not torch.equal(llama(IDS).logits, before)
    assert moved(make(twin, tmp_path, beta=0.0)).any()


def test_warmup_ratio_on_any_transformers(tmp_path):
    fastgrpo.patch()
    for config in (trl().GRPOConfig, trl().SFTConfig, fastgrpo.GRPOConfig):
        assert config(str(tmp_path), warmup_ratio=0.1).get_warmup_steps(95) == 10


def test_patching_leaves_no_note_that_every_model_would_inherit():
    fastgrpo.patch()
    assert not [
        name for name in vars(transformers.PreTrainedModel) if name.endswith("_cached_value")
    ]
