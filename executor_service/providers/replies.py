"""Whether a reply is an answer, and the node's output if it is."""

import re
from typing import Any

from executor_service.expressions.json_values import NOT_JSON, compact_json, json_in
from executor_service.graph.failures import FailureKind
from executor_service.graph.outcomes import Completed, Failed
from executor_service.providers.news import well_formed
from executor_service.providers.request import Json, Reply
from executor_service.providers.schemas import without_placeholders

# A gateway may pass on a notice as if the model had said it. The notice must be the whole reply,
# but for advice on what to do, so that an answer which discusses limits is not taken for one.
_LIMIT_NOTICE = re.compile(
    r"((your )?credit balance is too low( to access the \w+ API)?"
    r"|you(['\u2019]ve| have) (hit|reached) your ([\w-]+ )?(usage|session|weekly|spend) limit"
    r"|you['\u2019]ve hit your (opus |sonnet )?limit"
    r"|you(['\u2019]re| are) out of (extra usage|credits)|(claude (ai )?)?usage limit reached)"
    r"(\.?|\|\d+|\W+(resets (at |in |on )?(\w+ )?\d|your limit will reset|try again (at|in|later)"
    r"|upgrade to|please go to).*)",
    re.IGNORECASE,
)
_LONGEST_NOTICE = 300


def _is_limit_notice(text: str) -> bool:
    return len(text) <= _LONGEST_NOTICE and bool(_LIMIT_NOTICE.fullmatch(text.strip()))


def accept_reply(reply: Reply, schema: Json | None) -> Completed | Failed:
    if _is_limit_notice(reply.text):
        return Failed(f"usage limit reached: {reply.text.strip()}", FailureKind.CREDIT)
    answer = well_formed(reply.text if schema is None else reply.json_text or reply.text)
    if not answer.strip():
        return _bad_reply("the model gave an empty reply")
    if schema is None:
        return Completed(answer, session_id=reply.session_id)
    if (value := json_in(answer)) is NOT_JSON:
        return _bad_reply("the reply does not match output_format: it is not JSON")
    value = without_placeholders(value, schema)
    if miss := first_miss(value, schema):
        return _bad_reply(f"the reply does not match output_format: {miss}")
    return Completed(compact_json(value), structured=True, session_id=reply.session_id)


def _bad_reply(error: str) -> Failed:
    return Failed(error, FailureKind.BAD_REPLY)


def first_miss(value: Any, schema: Json) -> str | None:
    from jsonschema import Draft202012Validator, exceptions, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    # With an empty registry a `$ref` is never fetched from the network.
    validator = validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())
    try:
        miss = exceptions.best_match(validator.iter_errors(value))
    except Unresolvable as error:
        return f"its $ref {error.ref!r} names nothing in the schema"
    return f"{miss.json_path}: {miss.message[:300]}" if miss else None
