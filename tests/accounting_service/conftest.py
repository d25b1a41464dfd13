import pytest

from tests.support.ledger import PRICES, open_ledger


@pytest.fixture
def prices_file(tmp_path):
    path = tmp_path / "prices.yaml"
    path.write_text(PRICES)
    return path


@pytest.fixture
async def ledger(database_url, prices_file):
    async with open_ledger(database_url, prices_file) as ledger:
        yield ledger
