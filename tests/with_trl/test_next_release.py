"""On copies of TRL that are altered as a later release might be, a run works, gives way, or stops at once."""

import importlib
import shutil
import sys
from importlib import metadata
from pathlib import Path

import datasets
import pytest
import torch
from packaging.version import Version

import fastgrpo
from fastgrpo import SamplingParams
from fastgrpo.kernels.selfcheck import SelfCheckError, recorded, warn_once
from fastgrpo.patches.stand_in import NoAnswerError, StandIn
from fastgrpo.trl_bridge.seams import TrlReleaseError
from tests import tiny
from tests.training.runs import UNSEEN, Spy, fixed_rollouts, logs, moved
from tests.with_trl.runs import make, trl
from tests.with_trl.test_other_features import QUESTIONS, add, caller  # noqa: F401

SLEEP = "self.vllm_generation.sleep()"
NEEDS_A_RESULT = (SLEEP, "blocks, seconds = self.vllm_generation.drain()")
NEW_GENERATE_ARGUMENT = (
    "**generate_inputs, generation_config=",
    "**generate_inputs, streamer=None, generation_config=",
)
CORRECTION = "sampling/sampling_logp_difference/max"
INSTALL = r'pip install "trl==1\.21\.\*"'


@pytest.fixture
def alter(tmp_path, monkeypatch):
    """Puts a copy of TRL in its place, with each pair of texts replaced in its GRPO trainer, as a user would run it."""
    if Version(metadata.version("trl")) < Version("1.21"):
        pytest.skip("the copies are made of the newest TRL")
    source = Path(trl().__file__).parent

    def ours():
        return [name for name in sys.modules if name.partition(".")[0] == "trl"]

    def install(*changes, file="trainer/grpo_trainer.py"):
        fastgrpo.unpatch()
        path = shutil.copytree(source, tmp_path / "site/trl") / file
        text = path.read_text()
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        path.write_text(text)
        for name in ours():
            del sys.modules[name]
        monkeypatch.syspath_prepend(tmp_path / "site")
        monkeypatch.delenv("FASTGRPO_STRICT")
        warn_once.cache_clear()
        fastgrpo.patch()
        assert Path(importlib.import_module("trl").__file__).is_relative_to(tmp_path)

    installed = {name: sys.modules[name] for name in ours()}
    yield install
    fastgrpo.unpatch()
    for name in ours():
        del sys.modules[name]
    sys.modules.update(installed)


@pytest.mark.parametrize("use_vllm", [False, True])
def test_the_rehearsal_passes_and_leaves_no_trace(llama, tmp_path, work, use_vllm):
    reward, held_out = Spy(), datasets.Dataset.from_list(UNSEEN[:4])
    reward.__name__ = "spy"  # Older releases ask for it.
    with recorded() as verdicts:
        trainer = make(
            llama,
            tmp_path,
            trainer={"reward_funcs": reward, "eval_dataset": held_out},
            use_vllm=use_vllm,
        )
    assert ("the rehearsal of TRL's calls", "passed", "") in verdicts
    assert (reward.calls, work.rollouts, trainer.state.num_input_tokens_seen) == ([], [], 0)
    assert not any(trainer._metrics.values())


def test_a_new_call_on_the_engine_whose_result_is_dropped(alter, llama, tmp_path, work, caplog):
    alter(
        (
            SLEEP,
            "self.vllm_generation.llm.reset_prefix_cache(); self.vllm_generation.wake_up(tags=['weights'])",
        )
    )
    trainer = make(llama, tmp_path, use_vllm=True)
    assert moved(trainer).any()
    assert (len(work.rollouts), work.packed_passes) == (2, 2)
    assert logs(trainer)[0][CORRECTION] < 1e-3
    assert caplog.text.count("vllm_generation.wake_up() is ignored") == 1


@pytest.mark.parametrize(
    "change",
    [
        NEEDS_A_RESULT,
        (SLEEP, "self.vllm_generation.is_awake and self.vllm_generation.sleep()"),
        (
            SLEEP,
            "self._steps_since_sync += 1",
        ),  # as if the constructor had set it only beside a real vLLM
        (
            "        return self._compute_loss(",
            "        self.use_vllm and len(self.llm.x)\n        return self._compute_loss(",
        ),
    ],
    ids=["a result", "a flag", "the trainer's state", "in the loss"],
)
def test_a_new_need_of_vllm_keeps_the_engine(alter, llama, tmp_path, work, caplog, change):
    alter(change)
    trainer = make(llama, tmp_path, use_vllm=True, vllm_sampling_params=SamplingParams(min_p=0.1))
    assert "Using the same engine with use_vllm=False" in caplog.text
    assert moved(trainer).any()
    assert (len(work.rollouts), work.packed_passes, work.params[0].min_p) == (2, 2, 0.1)
    assert CORRECTION not in logs(trainer)[0]


def test_a_call_that_only_evaluation_makes(alter, llama, tmp_path, caplog):
    alter((SLEEP, "mode == 'eval' and list(self.vllm_generation.drain())"))
    make(llama, tmp_path, use_vllm=True)
    assert "failed its self-check" not in caplog.text
    trainer = make(
        llama,
        tmp_path,
        use_vllm=True,
        trainer={"eval_dataset": datasets.Dataset.from_list(UNSEEN[:4])},
    )
    assert "vllm_generation.drain() has no value" in caplog.text
    assert trainer.evaluate()["eval_reward"] > 0


def test_a_call_that_only_a_tools_turn_makes(alter, caller, tmp_path, caplog):  # noqa: F811
    alter(("llm_engine.model_config.max_model_len", "llm_engine.vllm_config.max_model_len"))
    model, tokenizer = caller
    arguments = {"processing_class": tokenizer, "tools": [add]}
    sizes = {"per_device_train_batch_size": 4, "max_completion_length": 200, "max_steps": 1}
    trainer = make(model, tmp_path, QUESTIONS, arguments, use_vllm=True, **sizes)
    assert "llm.llm_engine.vllm_config.max_model_len has no value" in caplog.text
    trainer.train()
    assert logs(trainer)[0]["tools/call_frequency"] == 0.5


def test_a_renamed_seam_for_sampling(alter, llama, tmp_path, work, caplog):
    alter(("_generate_single_turn", "_sample_one_turn"))
    assert moved(make(llama, tmp_path, use_vllm=True)).any()
    assert (len(work.rollouts), work.packed_passes) == (2, 2)
    assert "does not correct for vLLM" in caplog.text
    with pytest.raises(TrlReleaseError, match=INSTALL):
        make(llama, tmp_path, use_vllm=True, trainer={"rollout_func": fixed_rollouts})


@pytest.mark.parametrize(
    "changes",
    [
        [("_get_per_token_logps_and_entropies", "_score_tokens")],
        [
            ("compute_aux_loss=False,", "compute_aux_loss=False, why=None,"),
            ("compute_entropy=True,", "compute_entropy=True, why=1,"),
        ],
        [
            ("return logps, entropies, aux_loss", "return logps, entropies, aux_loss, None"),
            ("entropies, aux_loss = self._get", "entropies, aux_loss, _ = self._get"),
        ],
    ],
    ids=["renamed", "a new argument", "a new result"],
)
def test_scoring_that_has_changed_is_left_to_trl(alter, llama, tmp_path, work, caplog, changes):
    alter(*changes)
    trainer = make(
        llama, tmp_path, use_vllm=True, per_device_train_batch_size=2, gradient_accumulation_steps=4
    )
    assert "TRL's own scoring" in caplog.text
    assert (
        trainer.args.per_device_train_batch_size == 2
    )  # TRL's scoring might not fit a whole group.
    assert moved(trainer).any()
    assert (len(work.rollouts), len(work.passes)) == (2, 0)
    assert logs(trainer)[0][CORRECTION] < 1e-3


def test_a_new_argument_of_generate_gives_trls_own_run(alter, folder_of, tmp_path, work, caplog):
    alter(NEW_GENERATE_ARGUMENT)
    move = moved(make(tiny.load(folder_of()), tmp_path, use_vllm=True, max_steps=1))
    assert "Using TRL's own generation instead" in caplog.text
    assert (len(work.rollouts), work.packed_passes) == (0, 1)

    model = tiny.load(folder_of())
    fastgrpo.unpatch()
    assert tiny.distance(move, moved(make(model, tmp_path, max_steps=1))) < 1e-3


@pytest.mark.parametrize(
    ("change", "settings", "cause"),
    [
        (
            NEW_GENERATE_ARGUMENT,
            {"vllm_sampling_params": SamplingParams(stop=["a"])},
            "only its engines follow stop",
        ),
        (
            NEEDS_A_RESULT,
            {"trainer": {"rollout_func": fixed_rollouts}},
            "the vLLM that it gives to rollout_func",
        ),
        (("self.generation_config", "self.sampling_config"), {}, "generation_config"),
    ],
    ids=["sampling settings", "rollout_func", "a renamed attribute"],
)
def test_a_run_that_plain_trl_would_change_stops_at_once(
    alter, llama, tmp_path, change, settings, cause
):
    alter(change)
    with pytest.raises(TrlReleaseError, match=f"{cause}.*{INSTALL}"):
        make(llama, tmp_path, use_vllm=True, **settings)


def test_a_fault_of_trls_own_is_not_blamed_on_the_patches(alter, llama, tmp_path, work):
    alter(
        (
            "        return self._compute_loss(",
            "        self.lr_scheduler.last_epoch\n        return self._compute_loss(",
        )
    )
    with recorded() as verdicts:
        trainer = make(llama, tmp_path, use_vllm=True)
    assert verdicts[-1][:2] == ("the rehearsal of TRL's calls", "not needed")
    assert moved(trainer).any()
    assert (len(work.rollouts), work.packed_passes) == (2, 2)


def test_no_fallback_hides_from_the_tests(alter, llama, tmp_path, monkeypatch):
    alter(NEEDS_A_RESULT)
    monkeypatch.setenv("FASTGRPO_STRICT", "1")
    with pytest.raises(SelfCheckError, match=r"vllm_generation\.drain\(\) has no value"):
        make(llama, tmp_path, use_vllm=True)


@pytest.mark.parametrize(
    "use", [bool, len, list, int, float, str, torch.tensor, lambda x: x == 1, lambda x: x[0]]
)
def test_a_stand_in_makes_no_value_up(use):
    with pytest.raises(NoAnswerError, match=r"engine\.stats\(\)\.blocks has no value"):
        use(StandIn("engine").stats().blocks)
