"""`runtally ui`."""

import asyncio
import re
import tempfile
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import click

from accounting_service.ledger.periods import zone_named
from runtally import garbage
from runtally.cli.interrupts import interruptions
from runtally.cli.options import db_option
from runtally.cli.output import emit, tell, warn
from runtally.client import AsyncClient
from runtally.client.connections import service_addresses
from runtally.client.projects import project_root
from runtally.importers.sessions.folders import take_in_new_sessions
from runtally.ui.access import Access, KeyAccess, TokenAccess
from runtally.ui.app import dashboard
from runtally.ui.live import LivePages
from runtally.ui.visits import Setup
from service_kit.addresses import TcpAddress
from service_kit.asgi import serve_asgi
from service_kit.background import in_background
from service_kit.environment import set_variable
from service_kit.errors import InvalidArgument
from service_kit.tls import plaintext_allowed, server_ssl_context

_IMPORT_SECONDS = 30
_ORIGIN = re.compile(r"https?://([\w.-]+|\[::1\])(:\d+)?/?", re.ASCII)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.option(
    "--listen", default="127.0.0.1:50080", metavar="ADDR", show_default=True, help="HOST:PORT."
)
@click.option("--no-browser", is_flag=True, help="Print the link, and open no browser.")
@click.option("--tz", default="", metavar="ZONE", help="Where days begin.  [default: UTC]")
@click.option("--banner", default="", metavar="TEXT", help="A label for the top of every page.")
@click.option(
    "--url",
    default="",
    metavar="URL",
    envvar="RUNTALLY_UI_URL",
    show_envvar=True,
    help="Share the dashboard at this address. Each visitor signs in with their own token.",
)
@click.option("--tls-cert", type=_FILE, help="This server's certificate chain.")
@click.option("--tls-key", type=_FILE, help="Its private key.")
@click.option("--allow-plaintext", is_flag=True, help="Do without TLS, as behind a proxy with it.")
@db_option
def ui(
    listen: str, no_browser: bool, tz: str, banner: str, url: str, db: str | None, **tls: object
) -> None:
    """Open the dashboard: what is running, what needs you, and where the money goes."""
    zone_named(tz)
    for name, value in tls.items():
        if value:
            set_variable(f"RUNTALLY_{name.upper()}", str(value))
    garbage.collect_new_objects_only()
    asyncio.run(_serve(listen, url, db, Setup(project_root(), tz, banner), not no_browser))


async def _serve(listen: str, url: str, db: str | None, setup: Setup, open_browser: bool) -> None:
    tls = server_ssl_context()
    check_exposure(TcpAddress.parse(listen), url, has_tls=bool(tls))
    live, scheme = LivePages(), "https" if tls else "http"
    access: Access
    async with AsyncExitStack() as stack:
        interrupted = stack.enter_context(interruptions())
        if url:
            access = TokenAccess(url)
            stack.push_async_callback(access.close)
        else:
            client = await stack.enter_async_context(AsyncClient(database_url=db, on_warning=warn))
            access = KeyAccess(client, scheme, lambda link: tell(f"For another browser: {link}"))
            await stack.enter_async_context(in_background(partial(_keep_importing, client)))
        app = dashboard(setup, access, live)
        address = await stack.enter_async_context(serve_asgi(app, listen, tls=tls))
        stack.callback(live.close)
        link = access.first_link(address)
        emit(link)
        if not url:
            tell("The link works once. Ctrl-C closes the dashboard, and runs go on.")
            if open_browser:
                stack.enter_context(_opened_in_browser(link, client.home))
        await interrupted.wait()


@contextmanager
def _opened_in_browser(link: str, home: Path) -> Iterator[None]:
    """By way of a private file, since every user of the machine can read a command line."""
    with tempfile.NamedTemporaryFile("w", dir=home, prefix="ui-", suffix=".html") as file:
        print(f'<meta http-equiv="refresh" content="0; url={link}">', file=file, flush=True)
        # A browser that runs in the terminal would not return.
        address = Path(file.name).as_uri()
        threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        yield


def check_exposure(listen: TcpAddress, url: str, has_tls: bool) -> None:
    services = service_addresses()
    if len(services) == 1:
        raise InvalidArgument("the dashboard needs both RUNTALLY_EXECUTOR and RUNTALLY_ACCOUNTING")
    if not (listen.is_loopback or url):
        raise InvalidArgument(
            f"{listen} is not loopback; to share the dashboard, give --url with the address that "
            "visitors will type"
        )
    if not url:
        return
    if not _ORIGIN.fullmatch(url):
        raise InvalidArgument(f"--url is {url!r}; write it as https://runtally.example.com")
    if not services or any(address.startswith("unix:") for address in services.values()):
        raise InvalidArgument(
            "a shared dashboard needs servers that check each visitor's token; set "
            "RUNTALLY_EXECUTOR and RUNTALLY_ACCOUNTING to their HOST:PORT"
        )
    parts = urlsplit(url)
    is_encrypted = parts.scheme == "https" and (has_tls or listen.is_loopback)
    is_local = listen.is_loopback and TcpAddress(parts.hostname or "", 0).is_loopback
    if not (is_encrypted or is_local or plaintext_allowed()):
        raise InvalidArgument(
            "visitors' tokens would cross the network in the clear; give an https --url with "
            "--tls-cert and --tls-key, or --allow-plaintext"
        )


async def _keep_importing(client: AsyncClient) -> None:
    """As `runtally spend` does, so that both show the same figures."""
    said: set[str] = set()

    def warn_once(text: str) -> None:
        if text not in said:
            said.add(text)
            warn(text)

    while True:
        await take_in_new_sessions(client, warn_once)
        await asyncio.sleep(_IMPORT_SECONDS)
