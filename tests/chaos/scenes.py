"""Nodes that wait where a test wants them to, for striking at an exact moment."""

from pathlib import Path

from runtally.client.values import status_name
from tests.support.runs import bash, spend, tally, times
from tests.support.waiting import wait_until


def paid(name, *tokens, **keys):
    return bash(name, spend(*tokens), tally(name), **keys)


def held(name, *tokens, **keys):
    """It reports its usage, and ends once it is released."""
    wait = f'until [ -e "$HOME/{name}.released" ]; do sleep 0.05; done'
    return bash(name, spend(*tokens), tally(name), wait, **keys)


def release(cluster, name):
    Path(cluster.cli.env["HOME"], f"{name}.released").touch()


def wait_for_node(cluster, name, count=1):
    wait_until(lambda: times(cluster.cli, name) >= count, what=f"node {name}")


def starts(cluster, *names):
    return [times(cluster.cli, name) for name in names]


def result(run):
    """Its status, and the input, output and completeness of its stored total."""
    return status_name(run), *figures_of(run.metadata.usage)


def figures_of(totals):
    return totals.input_tokens, totals.output_tokens, totals.complete
