"""The keys that several kinds of node share. The JSON Schema is generated from these structs."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from executor_service.graph.model import Retry, TriggerRule

Text = Annotated[str, Meta(pattern=r"\S")]
Milliseconds = Annotated[float, Meta(gt=0, le=1e12)]
# A list names aliases in the order of preference, and then the model to use if none is defined.
ModelList = Annotated[tuple[Text, ...], Meta(min_length=1)]
ModelName = str | ModelList
OnUncertain = Literal["pause", "rerun"]
MAX_FAN_OUT_ITEMS = 10_000
KEBAB_CASE = r"^[a-z0-9]+(-[a-z0-9]+)*$"


class SupersedeKeys(Struct, kw_only=True):
    """Supersedes the node if `when` holds once `node` has ended."""

    node: str
    when: Text | None = None


class NodeKeys(Struct, kw_only=True):
    """The keys of every node."""

    id: Text
    description: str = ""
    depends_on: tuple[str, ...] = ()
    trigger_rule: TriggerRule = TriggerRule.ALL_SUCCESS
    when: str | None = None
    always_run: bool = False
    output_type: str = ""
    superseded_by: tuple[str | SupersedeKeys, ...] = ()
    on_uncertain: OnUncertain | None = None


class OptionKeys(Struct, kw_only=True):
    id: Annotated[str, Meta(pattern=KEBAB_CASE)]
    label: str = ""


class RetryKeys(Struct, kw_only=True):
    """Extra tries after a failure. The delay doubles each time."""

    max_attempts: Annotated[int, Meta(ge=1, le=5)]
    delay_ms: Annotated[float, Meta(ge=1000, le=60_000)] = 3000
    on_error: Literal["transient", "all"] = "transient"


class WorkKeys(NodeKeys, kw_only=True):
    """The keys of a node that does something itself."""

    retry: RetryKeys | None = None
    timeout: Milliseconds | None = None
    mutates_checkout: bool = True


_NO_RETRY = Retry()


def retry_policy(keys: RetryKeys | None, default: Retry = _NO_RETRY) -> Retry:
    if keys is None:
        return default
    return Retry(keys.max_attempts, round(keys.delay_ms), on_all_errors=keys.on_error == "all")
