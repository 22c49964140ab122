import pytest

import fastgrpo
from tests.with_trl.spy import watch


@pytest.fixture(scope="session", autouse=True)
def _importable():
    """Beside a newer transformers, only the shims let an old TRL be imported at all."""
    fastgrpo.patch()
    fastgrpo.unpatch()


@pytest.fixture
def work(monkeypatch):
    return watch(monkeypatch)
