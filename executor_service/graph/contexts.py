"""What the engine offers to node kinds and providers."""

from executor_service.graph.model import (
    Attempt,
    ChildEnded,
    ChildRequest,
    Decision,
    Director,
    RunContext,
    Step,
)

__all__ = ["Attempt", "ChildEnded", "ChildRequest", "Decision", "Director", "RunContext", "Step"]
