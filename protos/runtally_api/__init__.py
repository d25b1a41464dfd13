"""The gRPC contract of both services, and the code generated from it."""

# How much of a run's id is shown, which is enough to name the run.
SHORT_ID_LENGTH = 12
