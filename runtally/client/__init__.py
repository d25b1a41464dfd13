"""Start, watch and resume runs from Python, embedded or on running services."""

from runtally.client.asynchronous import AsyncClient
from runtally.client.blocking import Client
from runtally.client.projects import read_workflow
from runtally.client.values import budget_limit, is_active, status_name
from service_kit.channels import rpc_errors

__all__ = [
    "AsyncClient",
    "Client",
    "budget_limit",
    "is_active",
    "read_workflow",
    "rpc_errors",
    "status_name",
]
