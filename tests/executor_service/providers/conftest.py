import itertools
import sys
from dataclasses import replace

import pytest

from tests.support.calls import Caller
from tests.tools import model_server as stand_in

MCP_SERVER = """\
import json, os, sys

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        continue
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "oracle", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "tell", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": os.environ["WORD"]}]},
    }.get(request["method"])
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
"""


@pytest.fixture
def workspace(tmp_path):
    directory = tmp_path / "my project"
    directory.mkdir()
    return directory


@pytest.fixture
def ask(scrubbed_process, workspace):
    return Caller(workspace)


@pytest.fixture
def sent(monkeypatch):
    """The bodies of the requests that the model server answered, each with its `headers`."""
    bodies = []
    answer = stand_in.Handler.answer

    def keep_and_answer(handler, path, body, *rest):
        bodies.append(body | {"headers": {k.lower(): v for k, v in handler.headers.items()}})
        answer(handler, path, body, *rest)

    monkeypatch.setattr(stand_in.Handler, "answer", keep_and_answer)
    return bodies


@pytest.fixture
def first_calls(monkeypatch):
    """Make the model's first response call a given tool."""

    def script(tool, arguments, namespace=None):
        plan_reply = stand_in.plan_reply

        def plan(body, script, step):
            if step > 1 or script.tag:
                return plan_reply(body, script, step)
            return stand_in.Reply(body["model"], "calling", tool, arguments, namespace)

        monkeypatch.setattr(stand_in, "plan_reply", plan)

    return script


@pytest.fixture
def late_cuts(monkeypatch):
    """Make `cut` strike when a response's content is whole and only its usage is still to come."""
    for path, last_frame in (("/v1/messages", -3), ("/v1/responses", -2)):
        name, render = stand_in.APIS[path]

        def render_late(*arguments, render=render, last_frame=last_frame):
            whole, frames = render(*arguments)
            for frame in frames:
                frame.text = frame is frames[last_frame]
            return whole, frames

        monkeypatch.setitem(stand_in.APIS, path, (name, render_late))


@pytest.fixture
def spoil_request(monkeypatch):
    """Make the server's request of this number "cut", "empty" (cut at once) or "unmetered"."""

    def spoil(number, how):
        deliver, numbers = stand_in.Handler.deliver, itertools.count(1)

        def deliver_spoilt(handler, record, frames, script, fault):
            if next(numbers) != number:
                deliver(handler, record, frames, script, fault)
            elif how == "unmetered":
                deliver(handler, record, frames, replace(script, usage="none"), fault)
            else:
                deliver(handler, record, frames if how == "cut" else [], script, "cut")

        monkeypatch.setattr(stand_in.Handler, "deliver", deliver_spoilt)

    return spoil


@pytest.fixture
def one_response_id(monkeypatch):
    """Give every response the same id, as some gateways do."""
    for path, (name, render) in list(stand_in.APIS.items()):

        def render_alike(*arguments, render=render):
            whole, frames = render(*arguments)
            for frame in frames:
                for key in ("message", "response"):
                    if isinstance(frame.data, dict) and key in frame.data:
                        frame.data[key]["id"] = "same"
            return whole, frames

        monkeypatch.setitem(stand_in.APIS, path, (name, render_alike))


@pytest.fixture
def oracle():
    """An MCP server whose tool `tell` answers with the value of $SECRET_WORD."""
    server = {"command": sys.executable, "args": ["-c", MCP_SERVER]}
    return {"oracle": server | {"env": {"WORD": "${SECRET_WORD}"}}}
