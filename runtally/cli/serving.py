"""The commands that host a service and prepare its database."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runtally import garbage
from runtally.cli.options import Number
from runtally.cli.output import reserve_stdout, tell
from runtally.home_files import default_database_url, default_prices_file
from service_kit.environment import variable
from service_kit.home import home_dir, private_dir

if TYPE_CHECKING:
    from service_kit.service import Service

_SERVICES = ("accounting", "executor")
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _option(flag: str, description: str, *, read_by_kit: bool = False, **more: Any) -> Decorator:
    """An option that can also be set as a variable: --max-runs as RUNTALLY_MAX_RUNS."""
    name = "RUNTALLY_" + flag.removeprefix("--").replace("-", "_").upper()
    if read_by_kit:
        return click.option(flag, help=f"{description}  [env var: {name}]", **more)
    # Shown, the variable is also named when its value is refused.
    return click.option(
        flag, help=description, envvar=name, show_envvar=True, show_default=True, **more
    )


_db_option = _option("--db", "Default: SQLite in RUNTALLY_HOME.", read_by_kit=True, metavar="URL")


def _server_options(port: int) -> Decorator:
    """`db`, and the fields of ServerOptions."""
    options = [
        _option("--listen", "HOST:PORT or unix:PATH.", default=f"127.0.0.1:{port}", metavar="ADDR"),
        _db_option,
        _option(
            "--status-listen", "HTTP for /livez, /readyz and /metrics.", default="", metavar="ADDR"
        ),
        _option(
            "--grace-seconds",
            "How long work may go on after SIGTERM.",
            default=20,
            type=Number(0, 86_400),
        ),
        _option(
            "--connection-age-seconds",
            "Clients reconnect at this age, so that new replicas get traffic; 0 for never.",
            default=300,
            type=Number(0, 86_400),
        ),
        _option("--accepted-tokens-file", "One `TOKEN ROLE` a line.", read_by_kit=True, type=_FILE),
        _option("--tls-cert", "This server's certificate chain.", read_by_kit=True, type=_FILE),
        _option("--tls-key", "Its private key.", read_by_kit=True, type=_FILE),
        _option(
            "--tls-client-ca",
            "Require client certificates from this authority.",
            read_by_kit=True,
            type=_FILE,
        ),
        _option(
            "--allow-plaintext", "Do without TLS off loopback.", read_by_kit=True, is_flag=True
        ),
    ]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _database_url(given: str | None, service: str) -> str:
    return given or variable("RUNTALLY_DB") or default_database_url(home_dir(), service)


@click.group()
def serve() -> None:
    """Serve one of the two services until SIGTERM or Ctrl-C.

    Callers must send RUNTALLY_TOKEN. If it is unset, a token is generated into RUNTALLY_HOME/token,
    where clients on this machine find it.
    """


@serve.command()
@_server_options(port=50052)
@_option("--prices", "Your own prices. Default: RUNTALLY_HOME/prices.yaml.", type=_FILE)
@_option("--otlp-listen", "Receive OpenTelemetry over HTTP too.", default="", metavar="ADDR")
def accounting(db: str | None, prices: Path | None, otlp_listen: str, **server: Any) -> None:
    """Store events, and price and add up their usage."""
    from accounting_service.app import open_accounting_server
    from service_kit.daemon import ServerOptions, run_server

    url, prices = _database_url(db, "accounting"), prices or default_prices_file(home_dir())
    garbage.collect_new_objects_only()
    options = ServerOptions(http_listen=otlp_listen, **server)
    run_server(options, lambda: open_accounting_server(url, prices))


@serve.command()
@_server_options(port=50051)
@_option("--accounting", "The accounting service.", required=True, metavar="ADDR")
@_option(
    "--data-dir",
    "For workspaces and transcripts; replicas share it. Default: RUNTALLY_HOME.",
    type=click.Path(file_okay=False, path_type=Path),
)
@_option(
    "--lease-seconds",
    "A lost executor's runs are taken over after this.",
    default=30,
    type=Number(0.1, 86_400),
)
@_option(
    "--max-runs", "Runs at once on this executor.", default=32, type=click.IntRange(1), metavar="N"
)
@_option(
    "--max-queued",
    "Each team's runs that may wait, over all replicas.",
    default=1000,
    type=click.IntRange(0),
    metavar="N",
)
@_option(
    "--launcher",
    "Where nodes run: beside the executor, or in a pod for each run.",
    default="local",
    type=click.Choice(["local", "kubernetes"]),
)
@_option("--pod-listen", "Pods dial this executor here.", default="", metavar="IP:PORT")
@_option("--pod-template", "The PodTemplate of runs.", default="runtally-run", metavar="NAME")
@_option("--pod-image", "Images that workflows may choose.", multiple=True, metavar="PATTERN")
def executor(
    db: str | None,
    accounting: str,
    data_dir: Path | None,
    lease_seconds: float,
    max_runs: int,
    max_queued: int,
    launcher: str,
    pod_listen: str,
    pod_template: str,
    pod_image: tuple[str, ...],
    **server: Any,
) -> None:
    """Run workflows, and send their events to accounting."""
    from executor_service.app import open_executor
    from executor_service.settings import ExecutorSettings, PodSettings
    from service_kit.channels import open_aio_channel
    from service_kit.daemon import ServerOptions, run_server

    if (launcher == "kubernetes") != bool(pod_listen):
        raise click.UsageError("--launcher kubernetes and --pod-listen go together")
    settings = ExecutorSettings(
        database_url=_database_url(db, "executor"),
        data_dir=private_dir((data_dir or home_dir()).absolute()),
        lease_seconds=lease_seconds,
        max_runs=max_runs,
        max_queued=max_queued,
        pods=PodSettings(pod_listen, pod_template, pod_image) if pod_listen else None,
    )

    @asynccontextmanager
    async def open_service() -> AsyncIterator[Service]:
        async with (
            open_aio_channel(accounting) as channel,
            open_aio_channel(accounting) as for_events,
            open_executor(settings, channel, for_events) as service,
        ):
            yield service

    garbage.collect_new_objects_only()
    reserve_stdout()
    run_server(ServerOptions(**server), open_service)


@serve.command(hidden=True)
@click.option("--executor", required=True, metavar="ADDR")
@click.option("--data-dir", required=True, type=click.Path(path_type=Path))
def pod(executor: str, data_dir: Path) -> None:
    """Run the nodes of one run. An executor starts this in a pod."""
    import asyncio

    from executor_service.launchers.pods.program import serve_pod
    from service_kit.environment import take_secrets
    from service_kit.logs import configure_logging

    take_secrets()
    configure_logging(as_json=True, level="info")
    garbage.collect_new_objects_only()
    asyncio.run(serve_pod(executor, data_dir))


@click.command()
@click.argument("service", type=click.Choice(_SERVICES), required=False)
@_db_option
def migrate(service: str | None, db: str | None) -> None:
    """Bring the tables of one service, or both, up to date. Replicas may do so at the same time."""
    import asyncio
    from contextlib import closing

    from service_kit.database import Database
    from service_kit.migrations import ensure_schema

    for name in [service] if service else _SERVICES:
        schema = import_module(f"{name}_service.app").SCHEMA
        with closing(Database(_database_url(db, name))) as database:
            asyncio.run(ensure_schema(database, schema))
        tell(f"The {name} tables are at schema {schema.head}.")
