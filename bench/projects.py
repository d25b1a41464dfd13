"""Scratch projects for the benchmark to run."""

import os
from pathlib import Path

ROOT = Path(__file__).parent.parent


def write_chain(project: Path, name: str, bodies: list[str]) -> Path:
    lines = [f"name: {name}", "nodes:"]
    for number, body in enumerate(bodies):
        lines += [f"  - id: {name}{number}", f"    {body}"]
        lines += [f"    depends_on: [{name}{number - 1}]"] * (number > 0)
    path = project / f"{name}.yaml"
    path.write_text("\n".join(lines))
    return path


def environment(project: Path) -> dict[str, str]:
    # An installed package has its bytecode, so a checkout must be allowed to write it.
    dropped = ("RUNTALLY_", "PYTHONDONTWRITEBYTECODE")
    env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
    return env | {"RUNTALLY_HOME": str(project / "home"), "PYTHONPATH": str(ROOT)}
