from itertools import count
from types import SimpleNamespace

import pytest

from runtally.reports.spend import gather_spend, limit_lines
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest, SubscriptionLimit
from service_kit.errors import Unavailable
from tests.support.ledger import Script, cents
from tests.support.reports import priced_ledger


async def test_rows_add_up_although_usage_arrives_between_pages(tmp_path):
    async with priced_ledger(tmp_path) as ledger:
        script = Script().call("a", cents(30)).call("b", cents(20)).call("c", cents(10))
        await ledger.send(script)

        def disturbed_by(attempts):
            async def get_spend(request):
                request.page_size = 2
                if request.page_token and (attempt := next(attempts, None)):
                    await ledger.send(script.call("c", cents(100), attempt=attempt))
                return await ledger.stub.GetSpend(request)

            return SimpleNamespace(GetSpend=get_spend)

        spend = await gather_spend(disturbed_by(iter([2])), GetSpendRequest(by="node"))
        rows = [(row.key, row.usage.cost_usd) for row in spend.rows]
        assert (rows, spend.total.cost_usd) == ([("c", "1.1"), ("a", "0.3"), ("b", "0.2")], "1.6")
        with pytest.raises(Unavailable, match="--until"):
            await gather_spend(disturbed_by(count(3)), GetSpendRequest(by="node"))


def test_a_limit_is_shown_until_it_is_reset():
    def limit(resets_at):
        reading = {"window_minutes": 300, "used_percent": 80, "resets_at": {"seconds": resets_at}}
        return SubscriptionLimit(source="codex", reading=reading)

    assert limit_lines([limit(600), limit(4_102_444_800)]) == [
        "codex's 5-hour limit was 80% used at 1970-01-01 00:00 UTC, and resets at 2100-01-01 00:00."
    ]
