from functools import partial

import pytest

from tests import tiny
from tests.episodes import stage


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return stage.save(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def model(folder):
    return tiny.load(folder, max_seq_length=2048)


@pytest.fixture
def says(monkeypatch):
    return partial(stage.put_words_in_its_mouth, monkeypatch)
