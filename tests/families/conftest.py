import functools

import pytest

from tests.families import models


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Saves a family's tiny model once, and gives its folder."""
    return functools.cache(
        lambda name, **changes: models.save(tmp_path_factory.mktemp(name), name, **changes)
    )
