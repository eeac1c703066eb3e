import pytest

from servers import in_thread


@pytest.fixture(scope="session")
def shared_server(tiny_artifact):
    with in_thread(tiny_artifact) as address:
        yield address


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_until_idle()


@pytest.fixture
def client(server):
    with server.client() as client:
        yield client
