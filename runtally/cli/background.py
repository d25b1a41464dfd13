"""`--detach` with no servers: a process of its own sets the run going and sees it through.

The command sends it the call to make. It answers with the run, or with the error.
"""

import asyncio
import os
import pickle
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from subprocess import PIPE, Popen
from typing import BinaryIO

from executor_service.launchers.folders import RunFolders
from runtally import garbage
from runtally.cli.interrupts import interruptions, unless_interrupted
from runtally.cli.output import warn
from runtally.client import AsyncClient, is_active
from runtally.client.waiting import Claim, Waiter
from runtally_api.executor.v1.executor_pb2 import Run
from service_kit.environment import SECRET_VARIABLES, take_secrets, variable
from service_kit.errors import RuntallyError
from service_kit.grpc_setup import use_grpc_settings
from service_kit.home import private_dir, private_opener
from service_kit.logs import configure_logging

# It has to survive pickling, as a `partial` of one of the client's methods does.
SetOff = Callable[[AsyncClient], Awaitable[Run]]

# With -P, the project's own modules cannot take the place of ours.
_COMMAND = ["-P", "-c", f"from {__name__} import main; main()"]


async def set_off_in_background(client: AsyncClient, set_off: SetOff, claim: Claim) -> Run:
    order = pickle.dumps((client.database_url, client.user, set_off, claim))
    outcome, warnings = await asyncio.to_thread(_launch, order)
    for warning in warnings:
        warn(warning)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _launch(order: bytes) -> tuple[Run | Exception, list[str]]:
    secrets = {name: variable(name) for name in SECRET_VARIABLES if variable(name)}
    with tempfile.TemporaryFile() as errors:
        process = Popen(
            [sys.executable, *_COMMAND],
            env=os.environ | secrets,
            stdin=PIPE,
            stdout=PIPE,
            stderr=errors,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(order)
        with suppress(EOFError), process.stdout:
            answer: tuple[Run | Exception, list[str]] = pickle.load(process.stdout)
            return answer
        status = process.wait()
        errors.seek(0)
        said = errors.read().decode(errors="replace").strip()
    raise RuntallyError(f"the background process ended with status {status}: {said}")


def main() -> None:
    take_secrets()
    use_grpc_settings()
    configure_logging(as_json=False)
    to_command = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    asyncio.run(_work(to_command, *pickle.load(sys.stdin.buffer)))


async def _work(to_command: BinaryIO, url: str, user: str, set_off: SetOff, claim: Claim) -> None:
    warnings: list[str] = []

    def answer(outcome: Run | Exception) -> None:
        with suppress(BrokenPipeError), to_command:
            to_command.write(pickle.dumps((outcome, warnings)))

    try:
        with interruptions() as interrupted:
            async with AsyncClient(
                database_url=url, user=user, on_warning=warnings.append
            ) as client:
                garbage.collect_new_objects_only()
                run = await set_off(client)
                with Waiter(client, run.run_id, claim) as waiter:
                    answer(run)
                    _print_to_log(client, run)
                    await unless_interrupted(_stay(client, run, waiter), interrupted)
    except (RuntallyError, OSError) as error:
        if to_command.closed:
            raise
        answer(error)


def _print_to_log(client: AsyncClient, run: Run) -> None:
    with suppress(RuntallyError, OSError):  # The run matters more than what it prints.
        path = private_dir(RunFolders(client.home, run.run_id).root) / "background.log"
        with open(path, "ab", opener=private_opener) as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)


async def _stay(client: AsyncClient, run: Run, waiter: Waiter) -> None:
    """Until the run has ended, or only a person can move it on."""
    while True:
        if is_active(run):
            run = await client.wait(run.run_id)
        if not (run.pause.HasField("until") and waiter.become_background_process()):
            return
        run = await waiter.wait_out(run)
