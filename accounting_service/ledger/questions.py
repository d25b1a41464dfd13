"""What can be asked about spend: the keys, and filters on them."""

from collections.abc import Iterable, Mapping

from accounting_service.ledger.names import MAX_NODE_ID_BYTES, check_id, tidy_name
from accounting_service.ledger.periods import PERIODS
from accounting_service.ledger.runs import LABEL
from runtally_api.accounting.v1.spend_pb2 import Filter
from service_kit.errors import InvalidArgument

MAX_KEYS = 8
MAX_FILTERS = 100

# Besides labels.
RUN_KEYS = ("workflow", "project", "user", "source")
KEYS = ("model", "provider", "node", "run", "session", "response", *RUN_KEYS, *PERIODS)

# The values that each key may have.
Filters = Mapping[str, set[str]]


def read_key(key: str, known: tuple[str, ...] = KEYS) -> str:
    if key.startswith(LABEL) and key != LABEL:
        return LABEL + tidy_name(key.removeprefix(LABEL))
    if key not in known:
        raise InvalidArgument(f"{key[:100]!r} is not a key; use {', '.join(known)} or label:KEY")
    return key


def read_filters(where: Iterable[Filter], known: tuple[str, ...] = KEYS) -> dict[str, set[str]]:
    filters: dict[str, set[str]] = {}
    for count, each in enumerate(where):
        if count == MAX_FILTERS:
            raise InvalidArgument(f"give at most {MAX_FILTERS} filters")
        key, value = read_key(each.key, known), each.value
        if key in ("node", "run", "response"):
            check_id(key, value, 4 * MAX_NODE_ID_BYTES, required=False)
        else:
            value = tidy_name(value)
        filters.setdefault(key, set()).add(value)
    return filters


def matches(values: Mapping[str, str], filters: Filters) -> bool:
    return all(values.get(key, "") in allowed for key, allowed in filters.items())
