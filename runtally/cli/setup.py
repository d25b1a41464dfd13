"""The commands that set up a project and a shell."""

import textwrap
from importlib.util import find_spec
from pathlib import Path

import click

from runtally.cli.output import emit
from service_kit.errors import AlreadyExists

_STARTER = Path(".runtally/workflows/change.yaml")
_AGENTS = ("claude", "codex")
_TESTS_BY_FILE = {
    "Cargo.toml": "cargo test",
    "go.mod": "go test ./...",
    "package.json": "npm test",
    "uv.lock": "uv run pytest",
    "pyproject.toml": "python3 -m pytest",
}
_NO_TESTS = 'echo "Put the command that runs your tests here."'


@click.command()
@click.option("--provider", type=click.Choice(_AGENTS), help="Default: the one that is installed.")
@click.option("--test", metavar="COMMAND", help="What runs your tests. Default: a guess.")
def init(provider: str | None, test: str | None) -> None:
    """Write a starter workflow: plan, implement, then tests beside a review, under a budget."""
    from runtally.client.projects import project_root

    project = project_root()
    path = project / _STARTER
    if path.exists():
        raise AlreadyExists(f"{path} exists already, and was left as it is")
    provider = provider or _installed_agent()
    test = (test or "").strip() or _guess_test_command(project)
    template = Path(__file__).with_name("starter.yaml").read_text(encoding="utf-8")
    script = textwrap.indent(test or _NO_TESTS, " " * 6).lstrip()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(template.format(provider=provider, test=script), encoding="utf-8")
    tests = (
        f"tests with `{test}`" if test else "has no test command yet: put one in its `test` node"
    )
    emit(
        f"Wrote {path}\nIt uses {provider}, and {tests}.\n\nNext:\n"
        "  runtally doctor\n"
        "  runtally run change --dry-run\n"
        '  runtally run change "Describe what you want changed"'
    )


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that makes SHELL complete commands, options and workflow names.

    \b
    bash:  eval "$(runtally completion bash)"
    zsh:   eval "$(runtally completion zsh)"    (after compinit)
    fish:  runtally completion fish | source
    """
    from click.shell_completion import shell_complete

    root = click.get_current_context().find_root().command
    shell_complete(root, {}, "runtally", "_RUNTALLY_COMPLETE", f"{shell}_source")


def _installed_agent() -> str:
    from executor_service.providers import PROVIDERS

    return next((name for name in _AGENTS if find_spec(PROVIDERS[name].sdk_module)), _AGENTS[0])


def _guess_test_command(project: Path) -> str:
    makefile = project / "Makefile"
    if makefile.is_file() and b"\ntest:" in b"\n" + makefile.read_bytes():
        return "make test"
    return next((test for file, test in _TESTS_BY_FILE.items() if (project / file).exists()), "")
