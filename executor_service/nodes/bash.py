"""`bash`: shell text, whose output is what it prints."""

from functools import partial

from executor_service.expressions.shell import ShellText, parse_shell
from executor_service.graph.model import Attempt, Step, Work
from executor_service.nodes.keys import Text
from executor_service.nodes.kind import NodeKind, Site
from executor_service.nodes.programs import ProgramKeys, program_work
from executor_service.processes.commands import bash_command
from executor_service.processes.running import Finished, run_command


class BashKeys(ProgramKeys, kw_only=True):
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
    return program_work(keys, partial(run_shell, read_shell(keys.bash, site)))


KIND = NodeKind(BashKeys, build, output_schema=lambda keys: keys.output_format)
