"""What the ledger holds after each kind of record, in both encodings."""

import itertools

import pytest

from accounting_service.app import open_accounting_server
from runtally_api.accounting.v1 import spend_pb2
from runtally_api.accounting.v1.accounting_pb2 import ListEventsRequest
from service_kit.callers import Caller
from tests.support.ledger import figures
from tests.support.telemetry import (
    JSON,
    NOON,
    PROTOBUF,
    claude_request,
    encode,
    log,
    logs,
    span,
    spans,
)

MODEL = "claude-sonnet-4-6"


class Books:
    def __init__(self, service, media_type):
        self.accounting, self._media_type = service.servicer, media_type
        self._receiver = service.companions[0].servicer.receiver

    async def send(self, request):
        signal = "logs" if "resourceLogs" in request else "traces"
        body = encode(signal, request, self._media_type)
        receiver = self._receiver
        return await receiver.export(
            receiver.signals[signal], body, Caller(), is_json=self._media_type == JSON
        )

    async def spend(self, key="source"):
        answer = await self.accounting.GetSpend(spend_pb2.GetSpendRequest(group_by=[key]), Caller())
        return {row.key: figures(row.usage) for row in answer.rows}

    async def tokens(self, key="source"):
        return {name: text.split()[0] for name, text in (await self.spend(key)).items()}


@pytest.fixture
async def books(database_url):
    # Decoding is over before the database is used, so each encoding needs only one of them.
    media_type = JSON if database_url.startswith("sqlite") else PROTOBUF
    async with open_accounting_server(database_url, None) as service:
        yield Books(service, media_type)


def codex(second, thread="t", **more):
    named = {"event.name": "codex.sse_event", "event.kind": "response.completed"}
    named |= {"conversation.id": thread, "model": "gpt-5.5"}
    stamp = {"event.timestamp": f"2027-01-02T12:00:{second:02}.461Z"}
    return {**log(named | stamp | more), "timeUnixNano": "0", "body": None}


def chat(input_tokens=116, output_tokens=300, response_id="", **more):
    named = {"gen_ai.operation.name": "chat", "gen_ai.response.model": MODEL}
    named |= {"gen_ai.response.id": response_id} if response_id else {}
    counts = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return named | {f"gen_ai.usage.{leg}": count for leg, count in counts.items()} | more


async def test_claude_events_count_once_with_their_cache_and_nothing_else_is_kept(books):
    cache = {"cache_read_tokens": 1000, "cache_creation_tokens": 30, "cache_creation_1h_tokens": 10}
    private = {"prompt": "PRIVATE", "user.email": "ada@example.invalid", "speed": "normal"}
    request = logs(
        claude_request(**cache, **private),
        claude_request("req_00000002", agent_id="helper"),
        log({"event.name": "subagent_completed", "session.id": "s", "total_tokens": 120}),
        resource={"team": "search", "runtally.label.site": "oslo", "host.name": "PRIVATE"},
    )
    for _ in range(2):
        assert not (await books.send(request)).HasField("partial_success")

    # 200 uncached at $3, 1000 read at $0.30, 20 written at $3.75, 10 at $6, and 40 out at $15.
    assert await books.spend() == {"claude-code": "1230/40 $0.001635"}
    assert await books.tokens("user") == {"ada@example.invalid": "1230/40"}
    assert await books.tokens("label:team") == {"search": "1230/40"}
    assert await books.tokens("label:site") == {"oslo": "1230/40"}
    stored = await books.accounting.ListEvents(ListEventsRequest(run_id="session:s"), Caller())
    assert len(stored.events) == 2
    assert b"PRIVATE" not in stored.SerializeToString()


async def test_codex_events_count_once_and_a_cut_marks_its_session(books):
    counts = {"input_token_count": "116", "output_token_count": "20", "tool_token_count": "136"}
    spawn = {"event.name": "codex.agent_communication", "kind": "spawn", "content": "PRIVATE"}
    request = logs(
        codex(1, **counts),
        codex(1, duration_ms="3"),
        codex(2, **counts),
        log(spawn | {"sender_thread_id": "t", "receiver_thread_id": "sub"}),
        codex(3, "sub", **counts),
        codex(4, "sub", **{"error.message": "PRIVATE"}),
        log({"event.name": "codex.tool_result", "conversation.id": "t", "output": "PRIVATE"}),
        log({"event.name": "api_request", "session.id": "another program's", "input_tokens": 1}),
        scope="codex_otel.log_only",
    )
    await books.send(request)
    await books.send(request)

    assert await books.tokens("session") == {"t": "232/40", "sub": ">=116/20"}
    stored = await books.accounting.ListEvents(ListEventsRequest(run_id="session:sub"), Caller())
    assert stored.events[0].event.session_observed.parent_session_id == "t"
    assert b"PRIVATE" not in stored.SerializeToString()


async def test_bad_records_are_a_partial_success_and_the_rest_count(books):
    answer = await books.send(
        logs(
            claude_request(),
            claude_request("req_00000002", input_tokens="many"),
            claude_request("req_00000003", **{"session.id": ""}),
            claude_request("req_00000004", **{"session.id": "s" * 300}),
            claude_request("req_00000005") | {"timeUnixNano": "0"},
            claude_request("req_00000006", output_tokens=1, request_status="failed"),
        )
    )
    assert answer.partial_success.rejected_log_records == 4
    assert answer.partial_success.error_message
    assert await books.tokens() == {"claude-code": ">=200/21"}


LITELLM_ANSWER = (
    "{'input_tokens': 100, 'cache_read_input_tokens': 7, 'cache_creation_input_tokens': 9, "
    "'cache_creation': {'ephemeral_1h_input_tokens': 0}, 'output_tokens': 300}"
)
OPENINFERENCE = {
    "openinference.span.kind": "LLM",
    "llm.model_name": MODEL,
    "llm.token_count.prompt": 116,
    "llm.token_count.completion": 300,
}


def libraries(message):
    """Each library's spans for one response of 116/300, as (attributes, parent's position)."""
    sdk, agent = chat(response_id=message), {"gen_ai.operation.name": "invoke_agent"}
    legacy = {key: value for key, value in sdk.items() if key != "gen_ai.operation.name"}
    invented = chat(response_id="chatcmpl-8be231f7-2af1-46fe-815a-ba0edb44643c")
    raw = {"id": message, "model": MODEL, "usage": LITELLM_ANSWER}
    return {
        "openllmetry": [(sdk, 0), (chat(116, 301, message), 0)],
        "openllmetry in a span": [(sdk, 3), (chat(116, 301, message), 3), ({}, 0)],
        "openinference": [(sdk, 2), (OPENINFERENCE, 0)],
        "openinference alone": [(OPENINFERENCE, 0)],
        "pydantic-ai": [
            (sdk, 2),
            (sdk | {"gen_ai.conversation.id": message}, 3),
            (agent | {"gen_ai.aggregated_usage.input_tokens": 116}, 0),
        ],
        "vercel": [(sdk, 2), (chat() | agent, 0)],
        "vercel legacy": [
            (legacy, 2),
            ({"gen_ai.request.model": MODEL, "ai.usage.inputTokens": 116}, 0),
        ],
        "litellm": [
            ({f"llm.anthropic.{key}": value for key, value in raw.items()}, 2),
            (invented | {"litellm.call_id": "c"}, 0),
        ],
    }


async def test_each_librarys_spans_count_once_however_they_are_split(books):
    splits = ("together", "apart", "reversed")
    for trace, (library, split) in enumerate(itertools.product(libraries(""), splits), 1):
        made = [
            span(number, attributes, parent=parent, trace=trace)
            for number, (attributes, parent) in enumerate(libraries(f"msg_{trace:08}")[library], 1)
        ]
        batches = [made] if split == "together" else [[each] for each in made]
        for batch in batches[:: -1 if split == "reversed" else 1]:
            await books.send(spans(*batch))
        total = f"{116 * trace}/{300 * trace}"
        assert await books.tokens("workflow") == {"shop": total}, (library, split)


async def test_openinferences_span_of_a_stream_is_known_in_another_trace(books):
    await books.send(spans(span(1, chat(response_id="msg_00000001"), trace=1)))
    await books.send(spans(span(2, OPENINFERENCE, trace=2, startTimeUnixNano=NOON)))
    assert await books.tokens() == {"otlp": "116/300"}
    # One that began after the first had ended is another response.
    await books.send(spans(span(3, OPENINFERENCE, trace=3, startTimeUnixNano=NOON + 2 * 10**6)))
    assert await books.tokens() == {"otlp": "232/600"}


async def test_what_a_span_counts_as(books):
    read, embedding = "gen_ai.usage.cache_read.input_tokens", chat(7)
    del embedding["gen_ai.usage.output_tokens"]
    no_usage = {"gen_ai.operation.name": "chat", "gen_ai.request.model": MODEL}
    failed = {"status": {"code": 2}}
    cases = {
        "cache left out": ([span(1, chat(10, 5, **{read: 100}))], "110/5"),
        "cache included": ([span(1, chat(110, 5, **{read: 100}))], "110/5"),
        "embedding": ([span(1, embedding | {"gen_ai.operation.name": "embeddings"})], "7/0"),
        "one id reused": ([span(n, chat(n, 5, "chatcmpl-7")) for n in (1, 2)], "3/10"),
        "alike with no ids": ([span(n, chat(1, 5)) for n in (1, 2)], "2/10"),
        "a framework's id": (
            [span(1, chat(1, 5, "a"), parent=2), span(2, chat(1, 5, "run-1"))],
            "1/5",
        ),
        "nested but distinct": (
            [span(1, chat(1, 5, "msg_11111111"), parent=2), span(2, chat(1, 5, "msg_22222222"))],
            "2/10",
        ),
        "no usage": ([span(1, chat(1, 5)), span(2, no_usage)], ">=1/5"),
        "refused": ([span(1, chat(1, 5)), span(2, no_usage, **failed)], "1/5"),
        "cut": ([span(1, chat(1, 5), **failed)], ">=1/5"),
        "claude's": ([span(1, chat(), name="claude_code.llm_request")], None),
        "codex's": ([span(1, {"gen_ai.usage.input_tokens": 1}, name="handle_responses")], None),
    }
    for trace, (made, _) in enumerate(cases.values(), 1):
        await books.send(spans(*(each | {"traceId": f"{trace:032x}"} for each in made)))
    counted = await books.tokens("run")
    assert {name: counted.get(f"session:{n:032x}") for n, name in enumerate(cases, 1)} == {
        name: expected for name, (_, expected) in cases.items()
    }


async def test_a_conversation_is_one_session_across_traces(books):
    talk = chat(**{"gen_ai.conversation.id": "talk"})
    await books.send(spans(span(1, talk, trace=1), span(2, talk, trace=2)))
    assert await books.tokens("session") == {"talk": "232/600"}
