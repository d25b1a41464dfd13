"""Start, watch and resume runs from Python, embedded or on running services."""

from runtally.client.asynchronous import AsyncClient
from runtally.client.blocking import Client
from runtally.client.connections import translated_errors
from runtally.client.values import budget_limit, is_active, status_name

__all__ = ["AsyncClient", "Client", "budget_limit", "is_active", "status_name", "translated_errors"]
