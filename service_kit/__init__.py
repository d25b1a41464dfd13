"""What both servers need, once: serving, access, health, logging, databases and migrations."""

from service_kit import grpc_setup  # noqa: F401  (it must run before gRPC is first used)
