"""`bash`: shell text, whose output is what it prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from executor_service.expressions.shell import ShellText, parse_shell
from executor_service.graph.model import Work
from executor_service.nodes.keys import Text, WorkKeys, retry_policy
from executor_service.nodes.kind import NodeKind, Site
from executor_service.processes.commands import bash_command
from executor_service.processes.running import Finished, run_command

if TYPE_CHECKING:
    from executor_service.graph.model import Attempt, Step
    from executor_service.graph.outcomes import Completed, Failed

DEFAULT_TIMEOUT_MS = 120_000


class BashKeys(WorkKeys, kw_only=True):
    """Runs shell text with bash. Its output is stdout, less one final newline."""

    bash: Text


async def run_shell(shell: ShellText, step: Step, attempt: Attempt) -> Finished:
    """A status other than 0 is returned. What keeps the text from running is raised."""
    variables = shell.variables(step)
    command = bash_command(shell.script(variables), variables, step.run.directory)
    return await run_command(command, attempt)


def read_shell(text: str, site: Site) -> ShellText:
    site.check_code(text)
    return site.reads(parse_shell(text, site.scope))


def build(keys: BashKeys, site: Site) -> Work:
    shell = read_shell(keys.bash, site)

    async def run(step: Step, attempt: Attempt) -> Completed | Failed:
        return (await run_shell(shell, step, attempt)).outcome()

    return Work(run, retry_policy(keys.retry), keys.timeout or DEFAULT_TIMEOUT_MS)


KIND = NodeKind(BashKeys, build)
