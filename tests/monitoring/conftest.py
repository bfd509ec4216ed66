import pytest

from tests.monitoring.helpers import make_rows


@pytest.fixture
def rows():
    return make_rows()
