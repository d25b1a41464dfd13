"""A database laid out as Archon's, for the importer to read."""

import json
import sqlite3
import uuid
from datetime import UTC, datetime, timedelta

import psycopg


def spent(input_tokens, output_tokens, model="m-5", **more):
    tokens = {"input": input_tokens, "output": output_tokens}
    return {"tokens": tokens, "model_usage": {"requested": "alias", "resolved": model}, **more}


class Archon:
    """`location` is a path or a PostgreSQL URL. An `old` schema lacks the later columns."""

    def __init__(self, location, old=False):
        self.location, self._old, self._rows = str(location), old, 0
        if self.location.startswith("postgres"):
            self.connection = psycopg.connect(
                self.location.replace("+psycopg", ""), autocommit=True
            )
            self._mark, key, document, time = "%s", "UUID", "JSONB", "TIMESTAMPTZ"
        else:
            self.connection = sqlite3.connect(location, isolation_level=None)
            self.connection.execute("PRAGMA journal_mode = WAL")
            self.connection.execute("PRAGMA synchronous = OFF")
            self._mark, key, document, time = "?", "TEXT", "TEXT", "TEXT"
        self.connection.execute(
            f"CREATE TABLE remote_agent_workflow_runs (id {key} PRIMARY KEY, workflow_name TEXT,"
            f" status TEXT, metadata {document}, started_at {time}, completed_at {time}"
            f"{'' if old else f', parent_run_id {key}'})"
        )
        self.connection.execute(
            f"CREATE TABLE remote_agent_workflow_events (id {key} PRIMARY KEY,"
            f" workflow_run_id {key},"
            f" event_type TEXT, step_name TEXT, data {document}, created_at {time}"
            f"{'' if old else ', event_order BIGINT'})"
        )
        self.connection.execute(
            "CREATE INDEX events_by_run ON remote_agent_workflow_events (workflow_run_id)"
        )

    def run(self, workflow, status="running", parent=None, **metadata):
        run_id = str(uuid.uuid4())
        columns = {"id": run_id, "workflow_name": workflow, "status": status}
        columns |= {"metadata": json.dumps(metadata), "started_at": self._now()}
        self._insert("runs", columns | ({"parent_run_id": parent} if parent else {}))
        self.row(run_id, "workflow_started")
        return run_id

    def update(self, run_id, status, **metadata):
        query = "UPDATE remote_agent_workflow_runs SET status = ?, metadata = ? WHERE id = ?"
        self.connection.execute(
            query.replace("?", self._mark), (status, json.dumps(metadata), run_id)
        )

    def row(self, run_id, event_type, step=None, data=None, **columns):
        self._rows += 1
        text = data if isinstance(data, str | bytes) else json.dumps(data or {})
        order = {} if self._old else {"event_order": self._rows}
        identity = {"id": str(uuid.uuid4()), "workflow_run_id": run_id, "created_at": self._now()}
        content = {"event_type": event_type, "step_name": step, "data": text}
        self._insert("events", identity | order | content | columns)

    def call(self, run_id, step, data, end="node_completed"):
        self.row(run_id, "node_started", step, {"provider": "claude", "model": "m-5"})
        self.row(run_id, end, step, data)

    def resume(self, run_id):
        self.row(run_id, "workflow_resumed", data={"error": "it broke"})
        self.row(run_id, "workflow_started")

    def _now(self):
        """Several rows share a second, as they do in Archon's SQLite."""
        time = datetime(2026, 3, 2, 12, tzinfo=UTC) + timedelta(seconds=self._rows // 3)
        return f"{time:%Y-%m-%d %H:%M:%S}" if self._mark == "?" else time

    def _insert(self, table, columns):
        marks = ", ".join([self._mark] * len(columns))
        self.connection.execute(
            f"INSERT INTO remote_agent_workflow_{table} ({', '.join(columns)}) VALUES ({marks})",
            list(columns.values()),
        )
