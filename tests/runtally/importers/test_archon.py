import pytest

from runtally.importers import archon as importer
from runtally.importers.archon import import_archon
from service_kit.errors import InvalidArgument, NotFound, Unavailable
from tests.support.archon import Archon, spent
from tests.support.ledger import figures
from tests.support.reports import page_of, priced_ledger, view_of


@pytest.fixture
async def ledger(tmp_path):
    async with priced_ledger(tmp_path) as opened:
        yield opened


@pytest.fixture
def archon(tmp_path):
    (tmp_path / "my archon #1?").mkdir()
    source = Archon(tmp_path / "my archon #1?" / "archon.db")
    yield source
    source.connection.close()


def states(view):
    return {node_id: node.state_in_words for node_id, node in view.nodes.items()}


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
async def test_a_resumed_child_counts_once_however_often_it_is_imported(
    ledger, archon, backend, request
):
    if backend == "postgres":
        archon = Archon(request.getfixturevalue("postgres_url"))
        request.addfinalizer(archon.connection.close)
    parent = archon.run("parent")
    archon.call(parent, "first", spent(10, 2, node_output="plan"))
    child = archon.run("kid", parent=parent, parent_node_id="sub")
    archon.call(child, "a", spent(40, 4), end="node_failed")
    archon.update(child, "failed", parent_node_id="sub", total_tokens_in=40, total_tokens_out=4)
    archon.row(parent, "node_failed", "sub", spent(40, 4, type="workflow"))
    archon.update(parent, "failed", error="it broke", total_tokens_in=50, total_tokens_out=6)

    assert (await import_archon(ledger.stub, archon.location)).differences == []
    view = await view_of(ledger, parent)
    assert (view.status, view.run.error) == ("failed", "it broke")

    archon.resume(parent)
    archon.row(parent, "node_skipped_prior_success", "first", {"node_output": "plan"})
    archon.resume(child)
    archon.call(child, "a", spent(60, 6))
    archon.update(child, "completed", total_tokens_in=100, total_tokens_out=10)
    archon.row(parent, "node_completed", "sub", spent(100, 10, type="workflow", child_run_id=child))
    archon.row(parent, "node_skipped", "never", {"reason": "when_condition"})
    archon.update(parent, "completed", total_tokens_in=150, total_tokens_out=16)

    grown = await import_archon(ledger.stub, archon.location)
    again = await import_archon(ledger.stub, archon.location)

    assert (grown.changed_runs, grown.refusals, again.new_events) == (2, [], 0)
    assert [(d.run.id, d.recorded.input_tokens) for d in again.differences] == [(parent, 150)]
    assert await ledger.total(child) == "100/10 $0.00045"
    assert await ledger.total(parent) == "110/12 $0.00051"
    assert await ledger.spend("day") == {"2026-03-02": "110/12 $0.00051"}
    view = await view_of(ledger, parent)
    assert states(view) == {"first": "completed (restored)", "sub": "completed", "never": "skipped"}
    assert (view.status, view.nodes["first"].output) == ("completed", "plan")
    assert figures(view.nodes["sub"].usage) == "100/10 $0.00045"


async def test_a_status_that_changes_in_place_is_followed(ledger, archon):
    run = archon.run("w", "paused")
    archon.row(run, "approval_requested", "gate")
    await import_archon(ledger.stub, archon.location)
    assert states(await view_of(ledger, run)) == {"gate": "paused"}

    archon.row(run, "node_completed", "gate", {"approval_decision": "approved"})
    archon.update(run, "cancelled")
    result = await import_archon(ledger.stub, archon.location)

    view = await view_of(ledger, run)
    assert (result.refusals, view.status, states(view)) == ([], "cancelled", {"gate": "completed"})
    assert figures(view.usage) == "0/0 $0"


async def test_groups_count_their_bodies_once_and_no_iteration_as_a_repeat(ledger, archon):
    run = archon.run("w", "completed")
    for outer in (1, 2):
        archon.row(run, "loop_iteration_started", "g", {"iteration": outer})
        archon.row(run, "loop_iteration_started", "g.h", {"iteration": 1})
        archon.call(run, "g.h.work", spent(10, 1, iteration=1))
        archon.row(run, "node_completed", "g.h", {"aggregate": True, "cost_usd": 9})
    archon.row(run, "node_completed", "g", {"aggregate": True, "cost_usd": 18})

    await import_archon(ledger.stub, archon.location)

    view = await view_of(ledger, run)
    assert {name: figures(node.usage) for name, node in view.nodes.items()} == {
        "g": "20/2 $0.00009"
    }
    assert figures(view.breakdown.waste.total) == "0/0 $0"


@pytest.mark.parametrize(
    ("data", "total"),
    [
        ("{not json", ">=10/1 >=$0.000045"),
        ("[" * 100_000, ">=10/1 >=$0.000045"),
        (b"\xff\x00", ">=10/1 >=$0.000045"),
        ('{"tokens": {"input": NaN, "output": 1}}', ">=10/1 >=$0.000045"),
        ({"tokens": {"input": "7"}, "node_output": 7, "model_usage": 7}, ">=10/1 >=$0.000045"),
        ({"node_output": "half a pair: \ud83d"}, ">=10/1 >=$0.000045"),
        ({"cost_usd": 0.5}, ">=10/1 >=$0.500045"),
        (spent(10, 1, "unlisted", cost_usd=0.25), "20/2 $0.250045"),
        (spent(300_000, 0, "tiered"), "300010/1 >=$0.900045"),
        (spent(10, 1, "claude-sonnet-4-6", cost_usd=0.000045), "20/2 $0.00009"),
        (spent(10, 1, "claude-sonnet-4-6", cost_usd=0.000135), ">=20/2 >=$0.00009"),
    ],
    ids=range(11),
)
async def test_a_row_that_says_too_little_costs_only_its_own_usage(ledger, tmp_path, data, total):
    archon = Archon(tmp_path / "old.db", old=True)
    run = archon.run("w", "completed")
    archon.call(run, "odd", data)
    archon.call(run, "good", spent(10, 1))
    archon.row(run, "node_skipped", None, "null", created_at="yesterday")
    archon.connection.close()

    result = await import_archon(ledger.stub, archon.location)

    assert result.refusals == [] and result.malformed_rows >= 1
    assert await ledger.total(run) == total
    assert "odd" in await page_of(ledger, run)


async def test_a_killed_call_and_a_deleted_child_make_lower_bounds(ledger, archon):
    killed, bereft = archon.run("killed", "failed"), archon.run("bereft", "completed")
    archon.call(killed, "a", spent(10, 1))
    archon.row(killed, "node_started", "b", {"provider": "claude"})
    archon.row(bereft, "node_completed", "sub", spent(5, 5, type="workflow", child_run_id="gone"))

    result = await import_archon(ledger.stub, archon.location)

    assert [await ledger.total(killed), await ledger.total(bereft)] == [
        ">=10/1 >=$0.000045",
        "? $?",
    ]
    assert [found.run.id for found in result.differences] == [killed]


async def test_large_outputs_arrive_whole_after_an_interrupted_import(
    ledger, archon, tmp_path, monkeypatch
):
    big, spill, secret = "é" * 3_000_000, tmp_path / "a.nodeoutput", tmp_path / "id_rsa"
    run = archon.run("w", "completed")
    for step, path, text in (("spilled", spill, big), ("other", secret, "key")):
        path.write_text(text, "utf-8")
        clipped = {"node_output": "clip", "node_output_original_bytes": len(text.encode())}
        archon.row(run, "node_completed", step, clipped | {"node_output_spill_path": str(path)})
    send = importer.send

    async def send_and_break(accounting, batch):
        await send(accounting, batch)
        raise Unavailable("the connection broke")

    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(importer, "send", send_and_break)
        await import_archon(ledger.stub, archon.location)
    assert (await import_archon(ledger.stub, archon.location)).refusals == []

    nodes = (await view_of(ledger, run)).nodes
    assert (nodes["spilled"].output == big, nodes["other"].output) == (True, "clip")


async def test_the_source_is_left_exactly_as_it_was(ledger, archon, tmp_path):
    archon.call(archon.run("w"), "a", spent(1, 1))
    archon.connection.close()
    folder = tmp_path / "my archon #1?"
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert (await import_archon(ledger.stub, archon.location)).runs == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


async def test_what_is_not_archons_database_is_refused_by_name(ledger, tmp_path, postgres_url):
    with pytest.raises(NotFound, match="is not a file"):
        await import_archon(ledger.stub, str(tmp_path / "none.db"))
    for location in (tmp_path / "prices.yaml", tmp_path / "ledger.db", postgres_url):
        with pytest.raises(InvalidArgument, match="as Archon's database"):
            await import_archon(ledger.stub, str(location))


async def test_days_do_not_depend_on_the_servers_date_style(ledger, postgres_url):
    archon = Archon(postgres_url)
    with archon.connection as connection:
        archon.call(archon.run("w"), "a", spent(40, 4))
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET DateStyle = 'SQL, DMY'")
    await import_archon(ledger.stub, postgres_url)
    assert await ledger.spend("day") == {"2026-03-02": "40/4 $0.00018"}


@pytest.mark.parametrize("location", ["postgresql:/me:s3cret@db/x", "host=db password=s3cret"])
async def test_a_mistyped_url_is_not_repeated(ledger, location):
    with pytest.raises(NotFound, match="postgresql:// URL") as refused:
        await import_archon(ledger.stub, location)
    assert "s3cret" not in str(refused.value)
