"""Whether a reply is an answer, and the node's output if it is."""

import json
import re

from executor_service.graph.outcomes import Completed, Failed
from executor_service.providers.request import Json, Reply

# Anchored, so that an answer which merely discusses limits is not taken for one.
_LIMIT_NOTICE = re.compile(
    r"(your )?credit balance is too low|you(['\u2019]ve| have) (hit|reached) your [\w -]{0,30}limit"
    r"|you(['\u2019]re| are) out of (extra usage|credits)|(claude (ai )?)?usage limit reached",
    re.IGNORECASE,
)
_LONGEST_NOTICE = 300
_FENCED = re.compile(r"```(?:json)?\s(.*)```", re.DOTALL)


def is_limit_notice(text: str) -> bool:
    return len(text) <= _LONGEST_NOTICE and bool(_LIMIT_NOTICE.match(text.strip()))


def accept_reply(reply: Reply, schema: Json | None) -> Completed | Failed:
    if is_limit_notice(reply.text):
        return Failed(f"usage limit reached: {reply.text.strip()}")
    answer = reply.text if reply.json_text is None else reply.json_text
    if not answer.strip():
        return Failed("the model gave an empty reply")
    if schema is None:
        return Completed(answer, session_id=reply.session_id)
    try:
        output = _checked_json(answer.strip(), schema)
    except ValueError as error:
        return Failed(f"the reply does not match output_format: {error}")
    return Completed(output, structured=True, session_id=reply.session_id)


def _checked_json(text: str, schema: Json) -> str:
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry

    fenced = _FENCED.fullmatch(text)
    try:
        value = json.loads(fenced[1] if fenced else text)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    # With an empty registry a `$ref` is never fetched from the network.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    if miss := exceptions.best_match(validator.iter_errors(value)):
        raise ValueError(f"{miss.json_path}: {miss.message[:300]}")
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
