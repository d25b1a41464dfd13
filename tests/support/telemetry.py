"""OTLP requests in both encodings, and the settings that docs/telemetry.md gives the agents."""

import base64
import json
import re
from importlib import import_module
from pathlib import Path

from google.protobuf.json_format import ParseDict

JSON, PROTOBUF = "application/json", "application/x-protobuf"
NOON = 1_798_891_200 * 10**9
PAGE = Path(__file__).parents[2] / "docs" / "telemetry.md"

_KINDS = {str: "stringValue", bool: "boolValue", int: "intValue", float: "doubleValue"}
_MODULES = {"logs": "logs", "traces": "trace", "metrics": "metrics"}


def pairs(attributes):
    return [{"key": key, "value": {_KINDS[type(v)]: v}} for key, v in attributes.items()]


def log(attributes, second=0):
    return {"timeUnixNano": str(NOON + second * 10**9), "attributes": pairs(attributes)}


def logs(*records, scope="com.anthropic.claude_code.events", resource=None):
    scoped = {"scope": {"name": scope}, "logRecords": list(records)}
    group = {"resource": {"attributes": pairs(resource or {})}, "scopeLogs": [scoped]}
    return {"resourceLogs": [group]}


def claude_request(request_id="req_00000001", **more):
    counts = {"input_tokens": 100, "output_tokens": 20}
    named = {"event.name": "api_request", "session.id": "s", "model": "claude-sonnet-4-6"}
    return log(named | counts | {"request_id": request_id} | more)


def span(number, attributes, *, name="chat", parent=0, trace=1, **more):
    """A span with a higher number ends later."""
    return {
        "traceId": f"{trace:032X}",
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": name,
        "endTimeUnixNano": NOON + number * 10**6,
        "attributes": pairs(attributes),
        **more,
    }


def spans(*records, scope="a-library"):
    resource = {"attributes": pairs({"service.name": "shop"})}
    scoped = {"scope": {"name": scope}, "spans": list(records)}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [scoped]}]}


def generated(signal, suffix):
    """Such as ExportTraceServiceRequest, for "traces" and "Request"."""
    name = _MODULES[signal]
    module = import_module(f"opentelemetry.proto.collector.{name}.v1.{name}_service_pb2")
    return getattr(module, f"Export{name.title()}Service{suffix}")


def encode(signal, request, media_type):
    text = json.dumps(request)
    if media_type == JSON:
        return text.encode()

    def in_base64(match):
        return f'{match[1]}"{base64.b64encode(bytes.fromhex(match[2])).decode()}"'

    text = re.sub(r'((?:traceId|panId)": )"(\w*)"', in_base64, text)
    return ParseDict(json.loads(text), generated(signal, "Request")()).SerializeToString()


def point_agents_at(env, url, token):
    """Applies the page's lines for both agents to a scrubbed environment."""
    page = PAGE.read_text().replace("http://127.0.0.1:4318", url).replace("YOUR_TOKEN", token)
    settings, config = (
        re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1] for language in ("json", "toml")
    )
    home = Path(env["HOME"])
    (home / ".claude").mkdir(exist_ok=True)
    (home / ".claude" / "settings.json").write_text(settings)
    with (home / ".codex" / "config.toml").open("a") as file:
        file.write(f"\n{config}")
