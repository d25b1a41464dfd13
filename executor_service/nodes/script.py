"""`script`: Python under uv, or JavaScript and TypeScript under bun, inline or in a named file."""

import re
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from executor_service.expressions.environment import run_environment
from executor_service.expressions.scope import Scope
from executor_service.expressions.scripts import parse_javascript, parse_python
from executor_service.graph.model import Attempt, Step, Work
from executor_service.nodes.inputs import bind_with
from executor_service.nodes.keys import Text
from executor_service.nodes.kind import Need, NodeKind, Site
from executor_service.nodes.programs import ProgramKeys, program_work
from executor_service.processes.commands import Script, bun_command, uv_command
from executor_service.processes.running import Finished, run_command

_SIGN_OF_CODE = re.compile(r"""[\n `;(){}&|<>$"']""")


class ScriptKeys(ProgramKeys, kw_only=True):
    """Runs inline code or a named script. Its output is stdout, less one final newline."""

    script: Text
    runtime: Literal["bun", "uv"]
    deps: tuple[Text, ...] = ()
    with_: dict[str, Any] = msgspec.field(name="with", default_factory=dict)

    @property
    def is_inline(self) -> bool:
        return _SIGN_OF_CODE.search(self.script) is not None


def build(keys: ScriptKeys, site: Site) -> Work:
    scope = site.scope.with_inputs(bind_with(keys.with_, site))
    runtime: str = keys.runtime
    script_for: Callable[[Step], Script]
    if keys.is_inline:
        script_for = _inline(keys, scope, site)
    else:
        path = site.script(keys.script)
        script_for = lambda step: Script(path=str(step.run.files_dir / path))  # noqa: E731
        runtime = "uv" if path.endswith(".py") else "bun"
        if runtime != keys.runtime:
            site.warn(f"{path} is run by {runtime}, not by `runtime: {keys.runtime}`")
    if keys.deps and runtime == "bun":
        site.warn("`deps` is ignored under bun, which installs what a script imports")

    async def run(step: Step, attempt: Attempt) -> Finished:
        script, variables = script_for(step), run_environment(scope, step)
        if runtime == "uv":
            command = uv_command(script, keys.deps, variables, step.run.directory)
        else:
            command = bun_command(script, variables, step.run.directory)
        return await run_command(command, attempt)

    return program_work(keys, run)


def _inline(keys: ScriptKeys, scope: Scope, site: Site) -> Callable[[Step], Script]:
    parse = parse_python if keys.runtime == "uv" else parse_javascript
    site.check_code(keys.script)
    text = site.reads(parse(keys.script, scope))

    def script_for(step: Step) -> Script:
        fitted = parse(keys.script, text.scope, step) if text.has_nested_fields else text
        return Script(fitted.code, fitted.values(step))

    return script_for


KIND = NodeKind(
    ScriptKeys,
    build,
    needs=lambda keys: () if keys.is_inline else [Need("script", keys.script)],
    output_schema=lambda keys: keys.output_format,
)
