import functools

import pytest

from support.pictures import make_vision_target


@pytest.fixture(scope="session")
def vision_target(tmp_path_factory):
    return functools.cache(lambda family: make_vision_target(tmp_path_factory.mktemp(family), family))
