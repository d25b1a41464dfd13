"""The current prices. A new or edited price file takes effect without a restart."""

import asyncio
import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from accounting_service.prices.book import PriceBook
from service_kit.watched_file import Watched, read_file


class PriceSource:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._content: bytes | None = None
        self._book = PriceBook({})
        self._watched = Watched(self.read_now)
        self._has_list = False

    def current(self) -> PriceBook:
        """While an edit has left the file broken, the prices from before it."""
        self._watched.get()
        return self._book

    async def ready_for(self, models: Iterable[str]) -> PriceBook:
        """`current`, for a transaction that holds a lock: the list prices are slow to load."""
        book = self.current()
        if not self._has_list and any(map(book.needs_list, models)):
            await asyncio.to_thread(import_module, "accounting_service.prices.catalog")
            self._has_list = True
        return book

    def read_now(self) -> PriceBook:
        """Raises InvalidArgument if the file is broken, or has gone since it was read."""
        if self._file is None or (self._content is None and not os.path.lexists(self._file)):
            return self._book
        if (content := read_file(self._file)) != self._content:
            from accounting_service.prices.price_file import parse_price_file

            self._book = PriceBook(parse_price_file(self._file, content))
            self._content = content
        return self._book
