import pytest

from shoal.client import Admin, AsyncClient, Client
from tests.client.stand_in import StandIn


@pytest.fixture
def server():
    stand_in = StandIn()
    yield stand_in
    stand_in.stop()


@pytest.fixture
def client(server):
    with Client(server.address) as client:
        yield client


@pytest.fixture
async def async_client(server):
    async with AsyncClient(server.address) as client:
        yield client


@pytest.fixture
def admin(server):
    with Admin(server.address) as admin:
        yield admin
