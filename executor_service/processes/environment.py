"""What the environment of a node's process takes from the executor and from the attempt."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from executor_service.processes import USAGE_FILE_VARIABLE
from service_kit.environment import NOT_INHERITED

if TYPE_CHECKING:
    from executor_service.graph.model import Attempt


def inherited_environment() -> dict[str, str]:
    """When this executor itself runs inside a node, the outer run's inputs are not passed on."""
    return {
        name: value
        for name, value in os.environ.items()
        if name not in NOT_INHERITED and not name.startswith("INPUTS_")
    }


def attempt_environment(attempt: Attempt) -> dict[str, str]:
    return {**attempt.process_mark, USAGE_FILE_VARIABLE: str(attempt.usage_file)}
