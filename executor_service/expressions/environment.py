"""The variables that a run adds to the environment of a process."""

from collections.abc import Mapping

from executor_service.expressions.json_values import text_of
from executor_service.expressions.references import MESSAGE_VARIABLES, PACK_DIR, STEP_VARIABLES
from executor_service.expressions.scope import Scope, variable_text
from executor_service.graph.model import Step

_VARIABLES = ("ARTIFACTS_DIR", "STATE_DIR", "WORKFLOW_ID", *MESSAGE_VARIABLES, *STEP_VARIABLES)


def input_variable(name: str) -> str:
    return "INPUTS_" + name.upper().replace("-", "_")


def given_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Those that hold text from a person or a model."""
    names = (*MESSAGE_VARIABLES, *STEP_VARIABLES)
    return {
        name: text
        for name, text in environment.items()
        if name in names or name.startswith("INPUTS_")
    }


def run_environment(scope: Scope, step: Step) -> dict[str, str]:
    run = step.run
    return {
        **run.settings.env,
        **{name: variable_text(name, step) for name in _VARIABLES},
        **{input_variable(name): text_of(each) for name, each in scope.input_values(step).items()},
        "BASE_BRANCH": run.base_branch,
        "LOG_DIR": str(run.log_dir),
        **({PACK_DIR: str(run.files_dir / scope.pack)} if scope.pack else {}),
    }
