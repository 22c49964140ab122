import pytest

from tests import bpe, notebook_scripts
from tests.training.runs import logs

pytestmark = pytest.mark.parametrize("trainer", ["trl", "fastgrpo"])


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return bpe.save(tmp_path_factory.mktemp("qwen"), "qwen2", "qwen", use_sliding_window=False)


def test_early_2025(qwen, monkeypatch, tmp_path, trainer, work):
    names = notebook_scripts.run("early_2025", qwen, monkeypatch, tmp_path, trainer=trainer)
    assert [len(groups) * len(groups[0]) for groups in work.rollouts[:4]] == [6] * 4
    assert work.packed_passes >= 4
    assert names["model"].is_loaded_in_4bit


def test_current(qwen, monkeypatch, tmp_path, capsys, trainer, work):
    names = notebook_scripts.run("current", qwen, monkeypatch, tmp_path, trainer=trainer)
    warm_up = logs(names["supervised"])
    assert warm_up[-1]["loss"] < 0.8 * warm_up[0]["loss"]
    assert "Count.</s>3 boxes?[" in capsys.readouterr().out
    for groups in work.rollouts[
        :4
    ]:  # The seed in vllm_sampling_params does not make a group's rows alike.
        assert len({completion.token_ids for group in groups for completion in group}) == 4
    assert {params.min_p for params in work.params[:4]} == {0.01}
