"""A restored ledger, a frozen executor, a failover and a connection pooler."""

import os
import shutil
import sys
from pathlib import Path
from urllib.parse import urlsplit

import psycopg

from tests.support.postgres import Postgres
from tests.support.programs import require_program
from tests.support.runs import bash, figures, once, spend, tally, times, write_workflow
from tests.support.waiting import free_port, wait_until

UNKNOWN = (None, None, False)


def spent(cli, *arguments):
    answer = cli.json("spend", *arguments)
    return figures(answer["total"]), {row["key"]: figures(row["usage"]) for row in answer["rows"]}


def test_a_restored_ledger_calls_what_it_has_lost_a_lower_bound(cli, tmp_path):
    write_workflow(cli, "kept", bash("a", spend(100, 10)))
    fails_once = bash("b", once("b", "exit 1"), spend(100, 10), depends_on=["a"])
    write_workflow(cli, "resumed", bash("a", spend(100, 10)), fails_once)
    write_workflow(cli, "gone", bash("a", spend(200, 20)))
    cli("run", "kept")
    cli("run", "resumed", status=1)
    shutil.copy(cli.home / "accounting.db", tmp_path / "backup")
    cli("resume", "last")
    cli("run", "gone")
    assert spent(cli, "--by", "workflow")[0] == (500, 50, True)

    shutil.copy(tmp_path / "backup", cli.home / "accounting.db")
    rows = {"kept": (100, 10, True), "resumed": (100, 10, False), "gone": UNKNOWN}
    assert spent(cli, "--by", "workflow") == ((200, 20, False), rows)
    assert "lost_events" not in cli("run", "kept").stderr


def test_a_server_notices_a_restore_that_a_running_node_has_since_written_past(cli, tmp_path):
    accounting, executor = cli.serve()
    chatter = f'until [ -e "$HOME/released" ]; do {spend(0, 0)}; {tally("a")}; sleep 0.1; done'
    write_workflow(cli, "long", bash("a", chatter))
    write_workflow(cli, "gone", bash("a", spend(200, 20)))
    running = cli.spawn("run", "long")
    wait_until(lambda: times(cli, "a"))
    accounting.stop()
    shutil.copy(cli.home / "accounting.db", tmp_path / "backup")
    accounting.start()
    cli("run", "gone")

    accounting.stop()
    shutil.copy(tmp_path / "backup", cli.home / "accounting.db")
    accounting.start()
    executor.process.wait_for("accounting_lost_events")
    wait_until(lambda: spent(cli, "--by", "workflow")[1].get("gone") == UNKNOWN)
    Path(cli.env["HOME"], "released").touch()
    running.finish()


# Locks every run and stops before the end of its pipeline, where no timeout of the server applies.
FROZEN_IN_A_PIPELINE = """
import os, signal, sys
from service_kit.drivers import driver_for
libpq = driver_for(sys.argv[1], 1).connect().pgconn
libpq.enter_pipeline_mode()
libpq.send_query_params(b"UPDATE executor_runs SET holder = holder", None)
libpq.send_flush_request()
libpq.flush()
assert libpq.get_result().command_tuples
print("locked", file=sys.stderr, flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_process_frozen_in_a_pipeline_holds_up_neither_a_cancel_nor_new_runs(cli, postgres_url):
    cli.serve("--lease-seconds", 9, db=postgres_url)
    write_workflow(cli, "long", bash("a", tally("a"), "sleep 600"))
    write_workflow(cli, "short", bash("a", spend(1, 1)))
    running = cli.spawn("run", "long", "--json")
    wait_until(lambda: times(cli, "a"))
    run_id = cli.json("runs")[0]["run_id"]
    cli.spawn("-c", FROZEN_IN_A_PIPELINE, postgres_url, program=[sys.executable]).wait_for("locked")
    cancel = cli.spawn("cancel", run_id)
    assert figures(cli.json("run", "short")["usage"]) == (1, 1, True)
    cancel.finish()
    assert running.finish(None).json["status"] == "cancelled"


def test_after_a_failover_connections_leave_the_server_that_is_now_read_only(cli, postgres_url):
    """Each new connection stands for one to the new primary."""
    cli.serve(db=postgres_url)
    write_workflow(cli, "w", bash("a", spend(40, 4)), bash("b", spend(10, 1), depends_on=["a"]))
    cli("run", "w")
    with psycopg.connect(postgres_url, autocommit=True) as operator:
        operator.execute("""
            CREATE TABLE demoted AS SELECT pid FROM pg_stat_activity;
            CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF pg_backend_pid() IN (SELECT pid FROM demoted) THEN
                    RAISE read_only_sql_transaction;
                END IF;
                RETURN NULL;
            END $$
        """)
        for table in ("executor_runs", "executor_outbox", "executor_leases", "accounting_runs"):
            when = f"BEFORE INSERT OR UPDATE OR DELETE ON {table}"
            operator.execute(f"CREATE TRIGGER demoted {when} EXECUTE FUNCTION refuse()")
    assert figures(cli.json("run", "w")["usage"]) == (50, 5, True)


def test_of_several_hosts_the_one_that_takes_writes_is_used(cli, postgres, postgres_url):
    with Postgres(durable=False, password=urlsplit(postgres_url).password) as standby:
        name = urlsplit(postgres_url).path[1:]
        standby.execute(f"CREATE DATABASE {name}")
        standby.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        first, second = (f"127.0.0.1:{each.port}" for each in (standby, postgres))
        write_workflow(cli, "w", bash("a", spend(40, 4)))
        for url in (
            postgres_url.replace(second, f"{first},{second}"),
            postgres_url.replace(second, "") + f"?host={first}&host={second}",
        ):
            assert figures(cli.json("run", "w", "--db", url)["usage"]) == (40, 4, True)


def test_it_works_behind_pgbouncer_in_transaction_mode(cli, postgres_url):
    program = require_program("pgbouncer")
    server, port = urlsplit(postgres_url), free_port()
    login = f"user={server.username} password={server.password}"
    settings = f"""
        [databases]
        * = host=127.0.0.1 port={server.port} {login}
        [pgbouncer]
        listen_addr = 127.0.0.1
        listen_port = {port}
        unix_socket_dir =
        auth_type = any
        pool_mode = transaction
        default_pool_size = 3
        server_round_robin = 1
    """
    as_nobody = ["--user=nobody"] * (os.geteuid() == 0)
    bouncer = cli.spawn(*as_nobody, cli.write("bouncer.ini", settings), program=[program])
    bouncer.wait_for("listening on")
    chain = [bash(f"n{n}", spend(10, 1), depends_on=[f"n{n - 1}"] * (n > 0)) for n in range(15)]
    write_workflow(cli, "w", *chain, mutates_checkout=False)
    url = postgres_url.replace(f":{server.port}/", f":{port}/")
    for run in [cli.spawn("run", "w", "--db", url, "--json") for _ in range(2)]:
        done = run.finish()
        assert figures(done.json["usage"]) == (150, 15, True) and "waiting" not in done.stderr
