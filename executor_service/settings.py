"""How one executor is set up."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class PodSettings:
    """For an executor that runs each run's nodes in a pod."""

    # The address on which it listens for its pods, and which they dial.
    listen: str
    # The name of a PodTemplate in its namespace.
    template: str
    # Shell patterns of the images that a workflow may choose, besides the template's.
    images: tuple[str, ...] = ()


@dataclass(frozen=True)
class ExecutorSettings:
    database_url: str = field(repr=False)
    # Holds workspaces, artifacts, transcripts and usage files. Replicas share it.
    data_dir: Path
    # It lives for one command: it executes only the runs that it is asked to, and their sub-runs.
    embedded: bool = False
    lease_seconds: float = 30.0
    max_runs: int = 32
    # Each team's runs that may wait for a free executor, over all replicas.
    max_queued: int = 1000
    pods: PodSettings | None = None

    @property
    def shares_runs(self) -> bool:
        """Its runs can wait in the queue, and go on on another executor."""
        return not self.embedded

    @property
    def has_one_caller(self) -> bool:
        return self.embedded

    @property
    def trusted_seconds(self) -> float | None:
        """How long after a renewal nodes may run. The rest of the lease is for stopping them.

        Nobody takes a run from an embedded process that is alive, even if it was suspended.
        """
        return None if self.embedded else self.lease_seconds - min(2.0, self.lease_seconds / 4)
