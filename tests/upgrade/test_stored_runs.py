"""What the executor's migration works out from rows that are hard to get from a real process."""

import json
from contextlib import closing

from sqlalchemy import MetaData, Table

from executor_service.app import SCHEMA
from executor_service.store import runs
from service_kit.database import Database
from service_kit.migrations import ensure_schema, upgrade

GATE = {"run_id": "r", "node_id": "n", "iteration": "", "message": "\0é?", "decisions": ["approve"]}
# In the first release's words.
PAUSES = [
    ("gate", {"error": "work in flight", "gate": GATE}),
    ("uncertain", {"error": "its executor stopped with work in flight, which may have had"}),
    ("uncertain", {"error": "in sub-run 1a, its executor stopped with work in flight, which"}),
    ("uncertain", {"error": "accounting lacks 3 of this run's events, as after restoring an old"}),
    ("interrupted", {"error": "its process ended before the run did"}),
]


def row(run_id, ending, directory="/project", parent_id=None):
    request = {"source_workflow": "w", "message": "\0", "workspace": {"directory": directory}}
    return {
        "id": run_id,
        "root_id": parent_id or run_id,
        "parent_id": parent_id,
        "workflow": "w",
        "files_digest": "",
        "status": "paused",
        "course": "{}",
        "request": json.dumps(request),
        "ending": json.dumps(ending),
        **dict.fromkeys(["invocation", "created_at", "updated_at"], 1),
        **dict.fromkeys(["cancel_requested", "pruned", "cleaned"], False),
    }


async def test_old_runs_get_their_kind_of_pause_and_their_project(database_url):
    rows = [row(str(number), ending) for number, (_, ending) in enumerate(PAUSES)]
    rows.append(row("child", {"gate": GATE}, "/workspaces/0", parent_id="0"))

    def store(connection):
        upgrade(connection, SCHEMA, "0001")
        table = Table("executor_runs", MetaData(), autoload_with=connection)
        connection.execute(table.insert(), rows)

    with closing(Database(database_url)) as database:
        await database.write(store)
        await ensure_schema(database, SCHEMA)
        *tops, child = [await database.read(runs.get, each["id"]) for each in rows]

    assert [run.ending.pause for run in tops] == [kind for kind, _ in PAUSES]
    assert {run.project for run in (*tops, child)} == {"/project"}
    assert child.ending.gate.id and child.ending.gate == tops[0].ending.gate
