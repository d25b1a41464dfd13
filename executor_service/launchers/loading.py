"""Loads a run's workflow. The executor and the run's pod both do, and must get the same one."""

from collections.abc import Mapping

from executor_service.graph.model import Workflow
from executor_service.lifecycle.run import Request


def load_for(request: Request, files: Mapping[str, str]) -> Workflow:
    from executor_service.workflows.loader import load_workflow

    return load_workflow(
        files,
        request.source_workflow,
        provider=request.provider,
        model=request.model,
        node_models=request.node_models,
        first_release=request.first_release,
    )
