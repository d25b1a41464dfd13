import pytest

from accounting_service.store import corrections, tables
from service_kit import bulk
from service_kit.errors import Unavailable
from tests.support.ledger import Script, at, open_ledger, usage

NOW = at("2027-01-02T00:00:00")


async def test_a_price_file_made_after_the_start_prices_stored_terms(database_url, tmp_path):
    file = tmp_path / "prices.yaml"
    tiers = {"fast": "$2", "thrifty": "$?"}
    async with open_ledger(database_url, file) as ledger:
        for tier, cost in tiers.items():
            used = usage(100_000, 10_000, model="gpt-5.5", service_tier=tier)
            await ledger.send(Script(tier, time=NOW).call("a", used))
            assert await ledger.total(tier) == f"100000/10000 {cost}"
        assert (await ledger.ask("GetSpend")).unpriced == ["gpt-5.5 [service_tier: thrifty]"]

        file.write_text("models: {gpt-5.5: {service_tier: thrifty, input: 1, output: 1}}")
        await ledger.ask("Reprice")
        assert await ledger.total("fast") == "100000/10000 $2"
        assert await ledger.total("thrifty") == "100000/10000 $0.11"


@pytest.mark.parametrize("responses", [1, 40])
async def test_a_final_figure_does_not_hide_the_terms_of_its_responses(ledger, responses):
    flex = [
        usage(40_000 // responses, 0, str(n), "gpt-5.5", service_tier="flex")
        for n in range(responses)
    ]
    script = Script(time=NOW).start("a").report("a", *flex)
    await ledger.send(script)
    await ledger.send(script.add("a", node_completed={"usage": usage(50_000, 0, model="gpt-5.5")}))
    assert await ledger.total() == "50000/0 >=$0.1"


async def test_a_final_figure_that_alone_names_the_terms_sets_the_price(ledger):
    fast = usage(100_000, 10_000, model="gpt-5.5", service_tier="fast")
    script = Script(time=NOW).start("a").report("a", usage(100_000, 10_000, model="gpt-5.5"))
    await ledger.send(script.add("a", node_completed={"usage": fast}))
    assert await ledger.total() == "100000/10000 $2"


async def test_a_disk_that_fills_up_during_a_repricing_is_named(tmp_path, monkeypatch):
    def fill_the_disk(connection, *_):
        connection.exec_driver_sql("PRAGMA max_page_count = 1")
        bulk.write_rows(connection, tables.traits, [(n, "k", "v") for n in range(500)], "skip")

    monkeypatch.setattr(corrections, "reprice", fill_the_disk)
    file = tmp_path / "prices.yaml"
    async with open_ledger(f"sqlite:///{tmp_path}/ledger.db", file) as ledger:
        await ledger.send(Script().call("a", usage(1, 1, model="mine")))
        file.write_text("models: {mine: {input: 1, output: 1}}")
        with pytest.raises(Unavailable, match="is full; free some space"):
            await ledger.ask("Reprice")
