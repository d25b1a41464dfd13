import pytest

from accounting_service.app import SCHEMA
from accounting_service.ledger import nodes, reports, runs, sums
from accounting_service.store.events import StoredEvent
from accounting_service.store.tables import SPEND_FIGURES
from tests.support.schemas import assert_migrations_give_schema

STORED_FIELDS = {
    sums.Sum: (
        "reports priced input output cost short unpriced roughly_priced cache_read "
        "cache_read_reports cache_write cache_write_reports reasoning reasoning_reports"
    ),
    reports.Report: (
        "response_id model time amount price unpriced problem cache_write_1h stated_cost "
        "remainder model_assumed cache_unknown base_cost"
    ),
    nodes.Start: ("kind fingerprint provider model spends_nothing"),
    nodes.End: (
        "outcome sequence time all_reported text output_bytes fingerprint structured "
        "output_chunks not_sent stop_reason"
    ),
    nodes.Attempt: (
        "invocation number first_sequence started_at last_event_at start end responses "
        "aggregate last_report_at session_id repeated notes chunks merged output_pruned"
    ),
    nodes.Node: ("first last attempts old_pages last_old"),
    runs.Invocation: ("first_time last_time events last_sequence ended status error"),
    runs.Origin: ("position workflow labels parent_run_id parent_node_id"),
    runs.Run: ("invocations origin sums prices unpriced"),
    runs.Spent: ("amount unpriced"),
    StoredEvent: ("time body digest"),
}


async def test_the_migrations_give_the_declared_tables(database_url):
    await assert_migrations_give_schema(database_url, SCHEMA)


@pytest.mark.parametrize(("kind", "fields"), STORED_FIELDS.items())
def test_stored_values_keep_their_fields_in_order(kind, fields):
    """They are stored by position, so a field that moves would change what old rows mean."""
    assert " ".join(kind.__struct_fields__).startswith(fields)


def test_the_spend_table_has_a_column_for_each_figure():
    assert [name.removesuffix("_nanos") for name in SPEND_FIGURES[:-1]] == [
        *sums.Sum.__struct_fields__
    ]
