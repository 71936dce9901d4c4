import pytest

from tests.server import shared_server
from tests.support import BACKENDS


@pytest.fixture
def server():
    return shared_server()


@pytest.fixture(params=BACKENDS)
def any_server(request):
    return shared_server(request.param)
