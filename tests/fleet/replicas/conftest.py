import pytest

from tests.fleet.replicas.group import Group


@pytest.fixture
def group():
    return Group()
