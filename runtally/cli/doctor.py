"""Checks everything that a run needs, and says how to get what is missing."""

import asyncio
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Literal

import click

from executor_service.notices import addresses, checking
from executor_service.providers import PROVIDERS, find_login
from executor_service.workflows.discovery import list_workflows, project_config
from executor_service.workflows.loader import load_workflow
from runtally.cli import exit_status
from runtally.cli.options import db_option, json_option
from runtally.cli.output import emit, emit_json
from runtally.client import AsyncClient
from runtally.client.connections import service_addresses
from runtally.client.projects import project_root, read_workflow
from runtally.reports.plain_text import aligned
from runtally_api.accounting.v1.budgets_pb2 import ListBudgetsRequest
from service_kit.environment import variable
from service_kit.errors import RuntallyError, Unavailable
from service_kit.home import home_dir

_SECONDS_TO_ANSWER = 10
# Each program's use, and whether most runs need it.
_PROGRAMS = {
    "bash": ("`bash` nodes", True),
    "git": ("worktrees", True),
    "uv": ("Python `script` nodes", False),
    "bun": ("JavaScript `script` nodes", False),
}


@dataclass(frozen=True)
class Finding:
    subject: str
    # "absent" is missing too, but nothing here needs it.
    state: Literal["ok", "absent", "problem"]
    detail: str


@click.command()
@json_option
@db_option
def doctor(as_json: bool, db: str | None) -> int:
    """Check the services, programs, logins, workflows and `notify:`. Spends and sends nothing.

    Exit status 1 if something that is needed is missing.
    """
    findings = asyncio.run(_examine(db))
    if as_json:
        emit_json([asdict(finding) for finding in findings])
    else:
        emit("\n".join(aligned([(one.state, one.subject, one.detail) for one in findings])))
    return exit_status.FAILED if any(one.state == "problem" for one in findings) else exit_status.OK


async def _examine(db: str | None) -> list[Finding]:
    workflows, needed = _workflows()
    if service_addresses():
        # Programs and logins matter on the executor's machine, not on this one.
        return [await _service(name, db) for name in ("executor", "accounting")] + workflows
    # One at a time, since each imports an SDK and the SDKs share modules.
    providers = [await asyncio.to_thread(_provider, name, needed) for name in PROVIDERS]
    return [
        await _service("executor", db),
        *map(_program, _PROGRAMS),
        *providers,
        *workflows,
        *_targets(),
    ]


async def _service(name: str, db: str | None) -> Finding:
    address = service_addresses().get(name)
    subject = name if service_addresses() else "storage"
    try:
        async with AsyncClient(database_url=db) as client:
            await _ask_something(client, name)
    except (RuntallyError, OSError) as error:
        return Finding(subject, "problem", str(error))
    storage = "the given database" if db or variable("RUNTALLY_DB") else f"SQLite in {home_dir()}"
    return Finding(subject, "ok", f"answers at {address}" if address else storage)


async def _ask_something(client: AsyncClient, service: str) -> None:
    with client.services.asking():
        try:
            async with asyncio.timeout(_SECONDS_TO_ANSWER):
                if service == "executor":
                    await client.list(limit=1)
                else:
                    await client.accounting.ListBudgets(ListBudgetsRequest())
        except TimeoutError:
            raise Unavailable(f"no answer within {_SECONDS_TO_ANSWER} s") from None


def _program(name: str) -> Finding:
    use, needed = _PROGRAMS[name]
    if path := shutil.which(name):
        return Finding(name, "ok", path)
    return Finding(name, "problem" if needed else "absent", f"not on PATH; install it for {use}")


def _provider(name: str, needed: Collection[str]) -> Finding:
    try:
        if login := find_login(name):
            return Finding(name, "ok", f"uses {login}")
        missing = f"no login; {PROVIDERS[name].login_hint}"
    except RuntallyError as error:
        missing = str(error)
    return Finding(name, "problem" if name in needed else "absent", missing)


def _targets() -> list[Finding]:
    project, findings = project_root(), []
    # `_workflows` reports a config that cannot be read.
    with suppress(RuntallyError):
        for target in project_config(project).settings().notify:
            subject = f"notify {addresses.name_of(target)}"
            try:
                findings.append(Finding(subject, "ok", checking.check(target, str(project))))
            except RuntallyError as error:
                findings.append(Finding(subject, "problem", str(error)))
    return findings


def _workflows() -> tuple[list[Finding], set[str]]:
    """Also the providers that the project's workflows call."""
    project = project_root()
    try:
        listed = list_workflows(project)
    except RuntallyError as error:
        return [Finding("workflows", "problem", str(error))], set()
    if not listed:
        return [Finding("workflows", "absent", f"none in {project}; run `runtally init`")], set()
    own = [entry for entry in listed if not entry.is_borrowed]
    sources = [read_workflow(entry.path, project) for entry in own if not entry.error]
    needed = {name for one in sources for name in load_workflow(one.files, one.workflow).providers}
    if broken := [entry.name for entry in own if entry.error]:
        detail = f"invalid: {', '.join(broken)}; `runtally validate` says why"
        return [Finding("workflows", "problem", detail)], needed
    detail = f"{len(listed)} in {project}"
    if unloadable := sum(bool(entry.error) for entry in listed):
        detail += f"; `runtally validate` says why {unloadable} from search_path would not run"
    return [Finding("workflows", "ok", detail)], needed
