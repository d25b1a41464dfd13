"""What decides a response's price, as it comes through the real Claude Code."""

import base64
import json
import struct
import zlib
from urllib.parse import unquote

import pytest

from tests.support.calls import directive
from tests.tools import model_server as stand_in

OPUS, HAIKU = "claude-opus-4-7", "claude-haiku-4-5-20251001"


def figures(attempt):
    return sorted((u.model, u.input_tokens, u.output_tokens) for u in attempt.responses.values())


def iteration(kind, tokens, model=None):
    counts = {"input_tokens": tokens[0], "output_tokens": tokens[1]}
    cache = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    return {"type": kind, **counts, **cache} | ({"model": model} if model else {})


@pytest.fixture
def edit_frames(monkeypatch):
    def patch(edit):
        name, render = stand_in.APIS["/v1/messages"]

        def render_edited(*arguments):
            whole, frames = render(*arguments)
            edit(frames)
            return whole, frames

        monkeypatch.setitem(stand_in.APIS, "/v1/messages", (name, render_edited))

    return patch


async def test_speed_region_and_tier_are_on_every_response(ask):
    terms = {"speed": "fast", "inference_geo": "us", "service_tier": "priority"}
    attempt = await ask("claude", directive(subagent=1, usage_extra=terms, sub_usage_extra=terms))

    found = [(u.speed, u.inference_geo, u.service_tier) for u in attempt.responses.values()]
    assert found == [("fast", "us", "priority")] * 3 and attempt.exact


@pytest.mark.parametrize("kind", ["compaction", "advisor_message"])
async def test_side_request_within_a_response_counts_once(kind, ask):
    listed = [iteration(kind, (5000, 300), OPUS), iteration("message", (100, 20))]
    attempt = await ask("claude", directive(usage_extra={"iterations": listed}))

    assert figures(attempt) == [(OPUS, 5000, 300), ("claude-sonnet-4-6", 100, 20)]
    assert attempt.exact


async def test_model_that_hands_over_in_mid_stream_counts(ask, edit_frames):
    listed = [
        iteration("message", (5000, 300), "claude-sonnet-4-6"),
        iteration("fallback_message", (100, 20), OPUS),
    ]

    def hand_over(frames):
        block = {"type": "fallback", "from": {"model": "claude-sonnet-4-6"}, "to": {"model": OPUS}}
        events = [
            stand_in.event("content_block_start", index=1, content_block=block),
            stand_in.event("content_block_stop", index=1),
            *(frame.data | {"index": 2} for frame in frames[1:4]),
        ]
        frames[2].data["delta"] = stand_in.event("text_delta", text="begun, ")
        frames[4:4] = map(stand_in.Frame, events)

    edit_frames(hand_over)
    attempt = await ask("claude", directive(usage_extra={"iterations": listed}))

    assert attempt.outcome.output == "begun, ok"
    assert figures(attempt) == [(OPUS, 100, 20), ("claude-sonnet-4-6", 5000, 300)]
    assert attempt.exact


@pytest.mark.parametrize("uncached", [1000, 0])
async def test_input_that_turns_out_to_be_cached_counts_once(uncached, ask, edit_frames):
    opening = {"input_tokens": 100_000, "cache_read_input_tokens": 0}
    edit_frames(lambda frames: frames[0].data["message"]["usage"].update(opening))

    attempt = await ask("claude", directive(cache_read=100_000 - uncached, **{"in": uncached}))

    assert attempt.tokens == (100_000, 20) and attempt.exact
    assert attempt.total("cache_read_tokens") == 100_000 - uncached


def amazon_event(data):
    """One message of Amazon's binary event stream."""
    fields = {b":event-type": b"chunk", b":message-type": b"event"}
    head = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", 7, len(value)) + value
        for name, value in fields.items()
    )
    body = json.dumps({"bytes": base64.b64encode(json.dumps(data).encode()).decode()}).encode()
    sizes = struct.pack(">II", 16 + len(head) + len(body), len(head))
    message = sizes + struct.pack(">I", zlib.crc32(sizes)) + head + body
    return message + struct.pack(">I", zlib.crc32(message))


@pytest.fixture
def clouds(monkeypatch, model_server):
    """Serve Bedrock's and Vertex's routes. Like them, answer under the maker's name."""

    def post(handler):
        body = json.loads(handler.rfile.read(int(handler.headers["Content-Length"])))
        body["model"] = HAIKU if "haiku" in unquote(handler.path) else OPUS
        script, step = stand_in.find_script(body)
        reply = stand_in.plan_reply(body, script, step)
        if not handler.path.endswith("invoke-with-response-stream"):
            handler.answer("/v1/messages", body, script, step, reply)
            return
        _, frames = stand_in.messages_api(body, reply, script.legs())
        stream = b"".join(amazon_event(frame.data) for frame in frames)
        handler.send_response(200)
        handler.send_header("Content-Type", "application/vnd.amazon.eventstream")
        handler.send_header("Content-Length", len(stream))
        handler.end_headers()
        handler.wfile.write(stream)

    monkeypatch.setattr(stand_in.Handler, "do_POST", post)

    def environment(cloud):
        return {
            f"CLAUDE_CODE_USE_{cloud}": "1",
            f"CLAUDE_CODE_SKIP_{cloud}_AUTH": "1",
            f"ANTHROPIC_{cloud}_BASE_URL": model_server.url,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "CLOUD_ML_REGION": "us-east5",
            "ANTHROPIC_VERTEX_PROJECT_ID": "project",
            "METADATA_SERVER_DETECTION": "none",
        }

    return environment


async def test_each_bedrock_model_keeps_its_own_name(ask, clouds, first_calls):
    opus, haiku = f"us.anthropic.{OPUS}", f"global.anthropic.{HAIKU}-v1:0"
    task = directive(tag="sub", out=100, **{"in": 50_000})
    call = {"description": "d", "subagent_type": "scout", "run_in_background": False}
    first_calls("Agent", call | {"prompt": task})
    agents = {"scout": {"description": "d", "prompt": "Look.", "model": haiku}}

    attempt = await ask("claude", directive(), model=opus, agents=agents, env=clouds("BEDROCK"))

    assert figures(attempt) == [(haiku, 50_000, 100), (opus, 100, 20), (opus, 100, 20)]
    assert {usage.seller for usage in attempt.responses.values()} == {"aws"} and attempt.exact


async def test_vertex_response_has_its_seller_and_region(ask, clouds):
    attempt = await ask("claude", directive(), model="haiku", env=clouds("VERTEX"))

    (usage,) = attempt.responses.values()
    assert (usage.model, usage.seller, usage.inference_geo) == (HAIKU, "google", "us-east5")
