import sqlite3
from contextlib import closing

from runtally.client import Client, status_name
from service_kit.home import home_dir
from tests.support.runs import bash, spend, write_workflow


def test_a_caller_that_waits_finishes_a_cancel_that_a_lost_executor_left_at_a_pause(cli):
    gate = {"id": "gate", "approval": {"message": "Go on?"}, "depends_on": ["plan"]}
    write_workflow(cli, "w", bash("plan", spend(40, 4)), gate)

    def start_and_wait():
        with Client() as client:
            run = client.start("w", project=cli.project, idempotency_key="k", wait=True)
            stored = client.get(run.run_id).run
            stored.ClearField("artifacts_directory")  # Only GetRun has it.
            assert stored == run
        return run

    paused = start_and_wait()
    assert status_name(paused) == "paused" and start_and_wait() == paused
    # As an executor leaves it that dies between pausing the run and cancelling it.
    with closing(sqlite3.connect(home_dir() / "executor.db")) as database, database:
        database.execute("UPDATE executor_runs SET cancel_requested = 1")

    cancelled = start_and_wait()

    assert (cancelled.run_id, status_name(cancelled)) == (paused.run_id, "cancelled")
    usage = cancelled.metadata.usage
    assert (usage.input_tokens, usage.output_tokens, usage.complete) == (40, 4, True)
