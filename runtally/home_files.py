"""The files in RUNTALLY_HOME that embedded mode and the servers use by default."""

from pathlib import Path

from service_kit.home import private_dir


def default_database_url(home: Path, service: str) -> str:
    from service_kit.database import sqlite_url

    return sqlite_url(private_dir(home) / f"{service}.db")


def default_prices_file(home: Path) -> Path:
    """It need not exist yet."""
    return home / "prices.yaml"
