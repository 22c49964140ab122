import pytest

from tests.episodes.conftest import folder, model, says  # noqa: F401


@pytest.fixture(autouse=True)
def without_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
