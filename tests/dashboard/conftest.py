import pytest
from visitor import ADMIN_TOKEN, Visitor


@pytest.fixture
async def web(start_web):
    async with start_web(admin_token=ADMIN_TOKEN) as started:
        yield started


@pytest.fixture
async def visitor(web):
    return await Visitor.signed_in(web.url)
