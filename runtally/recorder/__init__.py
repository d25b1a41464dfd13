"""Records usage from code that runtally does not run."""

from runtally.recorder.asynchronous import AsyncRecorder, AsyncStep
from runtally.recorder.blocking import Recorder, Step

__all__ = ["AsyncRecorder", "AsyncStep", "Recorder", "Step"]
