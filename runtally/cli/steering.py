"""The commands that answer, signal, cancel and watch a run."""

from functools import partial

import click

from runtally.cli import exit_status
from runtally.cli.endings import print_run
from runtally.cli.following import see_through
from runtally.cli.manner import Manner, choose_manner, manner_options, no_wait_option
from runtally.cli.options import (
    json_option,
    run_argument,
    with_executed_run,
)
from runtally.cli.output import reserve_stdout
from runtally.client import AsyncClient
from runtally.client.waiting import Claim
from runtally_api.executor.v1.executor_pb2 import Run


def _decision_command(fixed_decision: str, description: str) -> click.Command:
    async def answer(
        client: AsyncClient,
        run_id: str,
        comment: tuple[str, ...],
        gate_id: str,
        decision: str = fixed_decision,
        **flags: bool,
    ) -> int:
        manner = choose_manner(**flags)
        deciding = partial(
            AsyncClient.decide,
            run_id=run_id,
            decision=",".join(part.strip() for part in decision.split(",")),
            comment=" ".join(comment),
            gate_id=gate_id,
        )
        return await see_through(client, deciding, manner)

    gate_option = click.option(
        "--gate", "gate_id", default="", metavar="ID", help="Answer only the question with this id."
    )
    command = gate_option(manner_options(with_executed_run(answer)))
    command = click.argument("comment", nargs=-1, metavar="[COMMENT]")(command)
    if not fixed_decision:
        command = click.argument("decision")(command)
    return click.command(help=description)(run_argument(command))


approve = _decision_command("approve", "Approve the gate that RUN is paused at, and continue it.")
reject = _decision_command("reject", "Reject the gate that RUN is paused at.")
decide = _decision_command("", "Give the gate that RUN is paused at one of its decisions.")


@click.command()
@run_argument
@click.argument("event")
@click.argument("payload", default="", metavar="[JSON]")
@manner_options
@with_executed_run
async def signal(client: AsyncClient, run_id: str, event: str, payload: str, **flags: bool) -> int:
    """Send EVENT to the `wait` nodes of RUN, and follow it on. JSON becomes their `payload`."""
    manner = choose_manner(**flags)
    signalling = partial(AsyncClient.signal, run_id=run_id, event=event, payload=payload)
    return await see_through(client, signalling, manner, Claim.PASSER_BY)


@click.command()
@run_argument
@click.option("--abandon", is_flag=True, help="Cancel a failed run too, so that it can be pruned.")
@json_option
@with_executed_run
async def cancel(client: AsyncClient, run_id: str, abandon: bool, as_json: bool) -> None:
    """Stop RUN and its sub-runs for good, and keep their usage."""
    cancelled = await client.cancel(run_id, abandon=abandon, wait=True)
    await print_run(client, cancelled.run_id, as_json)


@click.command()
@run_argument
@click.option("--exit-status", "as_status", is_flag=True, help="Exit as `run` would, not with 0.")
@no_wait_option
@json_option
@with_executed_run
async def watch(
    client: AsyncClient, run_id: str, as_status: bool, no_wait: bool, as_json: bool
) -> int:
    """Follow RUN until it ends or needs a person. Ctrl-C leaves it going.

    With no servers, a run that is due goes on in this command if no other waits for it.
    """

    async def look(client: AsyncClient) -> Run:
        return (await client.get(run_id, run_only=True)).run

    reserve_stdout()
    status = await see_through(client, look, Manner(as_json, no_wait=no_wait), Claim.WATCHER)
    return status if as_status or status == exit_status.INTERRUPTED else exit_status.OK
