"""Opens the dashboard on scripted runs. No model is called, and all usage is sample data.

Its arguments go to `runtally ui`. Everything is kept in a temporary folder.
"""

import asyncio
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from datetime import UTC, datetime, timedelta
from pathlib import Path

from runtally.client import AsyncClient
from runtally_api.accounting.v1.accounting_pb2 import RecordEventsRequest
from runtally_api.accounting.v1.budgets_pb2 import Limit, SetBudgetRequest, StandingBudget
from runtally_api.accounting.v1.events_pb2 import Event, SessionObserved

ISSUES = {
    "Tax is rounded twice on refunds": "approve",
    "Dates in the Sydney shop are a day early": "",
}


async def stage(client: AsyncClient) -> None:
    async def run(workflow, message, team, wait=True, **inputs):
        labels = {"team": team}
        return await client.start(workflow, message, inputs=inputs, labels=labels, wait=wait)

    async def fix(issue, decision):
        asking = await run("fix-issue", issue, "web")
        if decision:
            await client.decide(asking.run_id, decision, "Looks right", wait=True)

    async def fail_and_resume():
        failed = await run("upgrade-dependency", "Move to SQLAlchemy 2.1", "platform")
        await client.resume(failed.run_id, wait=True)

    for team, period, dollars in (("web", "day", "12"), ("platform", "month", "200")):
        limit = Limit(max_cost_usd=dollars)
        budget = StandingBudget(label_key="team", label_value=team, period=period, limit=limit)
        await client.accounting.SetBudget(SetBudgetRequest(budget=budget))
    async for _ in client.accounting.RecordEvents([RecordEventsRequest(events=past_sessions())]):
        pass
    await asyncio.gather(
        *(fix(issue, decision) for issue, decision in ISSUES.items()),
        fail_and_resume(),
        run("review-pr", "Add gift cards to the checkout", "web"),
        run("upgrade-dependency", "Move to Pydantic 3", "platform"),
        run("release", "Version 4.12", "platform"),
    )
    await run("fix-issue", "Search ignores accents in product names", "web", False, pace="slow")
    await run("review-pr", "Cache the price list per region", "platform", False, pace="slow")


def past_sessions():
    """A month of sessions, as `runtally import` would bring them in."""
    dice, now = random.Random(7), datetime.now(UTC)
    models = {"claude-code": ["claude-sonnet-4-6", "claude-opus-4-6"], "codex": ["gpt-5.2-codex"]}
    for days_ago in range(1, 30):
        day = now - timedelta(days=days_ago)
        for _ in range(dice.randint(0, 2) if day.weekday() > 4 else dice.randint(3, 7)):
            source = dice.choice(["claude-code", "claude-code", "codex"])
            session = SessionObserved(
                session_id=str(uuid.UUID(int=dice.getrandbits(128))),
                source=source,
                project=dice.choice(["/sample/shop", "/sample/shop", "/sample/warehouse"]),
                user="sample",
                labels={"team": dice.choice(["web", "platform"])},
            )
            model = dice.choice(models[source])
            for number in range(dice.randint(10, 70)):
                tokens = dice.randint(20_000, 120_000)
                session.responses.add(
                    response_id=str(number),
                    model=model,
                    input_tokens=tokens,
                    cache_read_tokens=int(tokens * 0.9),
                    output_tokens=dice.randint(200, 2500),
                    time=day + timedelta(seconds=20 * number),
                )
            yield Event(time=day, session_observed=session)


def make_project(folder: Path) -> None:
    shutil.copytree(Path(__file__).with_name("project"), folder)
    os.chdir(folder)
    git = ["git", "-c", "user.name=Sample", "-c", "user.email=sample@example.invalid"]
    for command in ("init -q -b main", "add --all", "commit -q --no-gpg-sign -m Start"):
        subprocess.run([*git, *command.split()], check=True)


async def main() -> int:
    async with AsyncClient(user="sample") as client:
        print("Staging sample runs...", file=sys.stderr)
        await stage(client)
        command = ["-m", "runtally", "ui", "--banner", "Sample data", *sys.argv[1:]]
        dashboard = await asyncio.create_subprocess_exec(sys.executable, *command)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, dashboard.terminate)
        status = await dashboard.wait()
        # Those that were started from the dashboard have processes of their own.
        for state in ("running", "paused"):
            for run in await client.list(status=state):
                await client.cancel(run.run_id, wait=True)
        return status


if __name__ == "__main__":
    for name in [name for name in os.environ if name.startswith("RUNTALLY_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory(prefix="sample-", ignore_cleanup_errors=True) as temporary:
        os.environ["RUNTALLY_HOME"] = f"{temporary}/home"
        make_project(Path(temporary, "shop"))
        sys.exit(asyncio.run(main()))
