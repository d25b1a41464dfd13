"""The gRPC contract of both services, and the code generated from it."""

import os

# gRPC reads this on import. With fork support on, child processes die at random.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
