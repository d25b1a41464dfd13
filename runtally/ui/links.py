"""The addresses of the dashboard's pages. They are relative to the session's path."""

from collections.abc import Sequence
from urllib.parse import quote, urlencode

from runtally.reports.html.links import Links
from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest, SpendRow


def url(path: str, **query: str | Sequence[str]) -> str:
    given = urlencode({name: value for name, value in query.items() if value}, doseq=True)
    return f"{path}?{given}" if given else path


def run_url(run_id: str, part: str = "", **query: str) -> str:
    """A recorded run's id may hold a slash, so a part of a run is named before the id."""
    return url(f"{part or 'runs'}/{quote(run_id, safe=':')}", **query)


def window_url(path: str, window: GetSpendRequest, **more: str | Sequence[str]) -> str:
    same: dict[str, str | Sequence[str]] = {
        "since": window.since or "all",
        "until": window.until,
        "where": filters_of(window),
    }
    return url(path, **same | more)


def filters_of(narrowed: GetSpendRequest | SpendRow) -> list[str]:
    return [f"{each.key}={each.value}" for each in narrowed.where]


class RunLinks(Links):
    def __init__(self, run_id: str) -> None:
        self._run_id = run_id

    def node(self, node_id: str, run_id: str = "", iteration: str = "") -> str:
        return run_url(run_id or self._run_id, node=node_id, iteration=iteration)

    def run(self, run_id: str) -> str:
        return run_url(run_id)


class SpendLinks(Links):
    def __init__(self, window: GetSpendRequest, opens_runs: bool = True) -> None:
        self._window = window
        self._opens_runs = opens_runs

    def spend_row(self, by: str, row: SpendRow) -> str:
        if by == "run" and self._opens_runs:
            return run_url(row.key)
        own = filters_of(row) or [f"{by}={row.key}"]
        # Filters of one key allow any of their values, so the row's take the place of the window's.
        keys = {text.partition("=")[0] for text in own}
        others = [text for text in filters_of(self._window) if text.partition("=")[0] not in keys]
        return window_url("spend/runs", self._window, where=[*others, *own])
