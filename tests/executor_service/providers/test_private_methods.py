"""An SDK that has lost a private method that a driver uses fails before anything is sent."""

from claude_agent_sdk._internal.query import Query
from openai_codex.client import CodexClient

from executor_service.providers.codex.connection import Connection
from tests.support.calls import directive


async def test_claude_does_not_continue_a_session_whose_totals_are_unknown(ask, monkeypatch):
    first = await ask("claude", directive())
    send = Query._send_control_request

    async def send_but_for_usage(query, request, **options):
        return {} if request["subtype"] == "get_usage" else await send(query, request, **options)

    monkeypatch.setattr(Query, "_send_control_request", send_but_for_usage)
    later = await ask("claude", directive(), session_id=first.session_id)

    assert "[claude]" in later.outcome.error and not later.sent


async def test_codex_does_not_start_a_turn_that_it_could_not_follow(ask, monkeypatch):
    monkeypatch.setattr(Connection, "_read_message", CodexClient._read_message)

    attempt = await ask("codex", directive())

    assert "[codex]" in attempt.outcome.error and not attempt.sent
