"""A small servicer on the real accounting contract, for testing what hosts and calls services.

`python -m tests.support.echo OPTIONS_JSON` serves it. It drains until the file `drained` exists.
"""

import asyncio
import json
import os
import sys
import time
from contextlib import asynccontextmanager

from runtally_api.accounting.v1 import accounting_pb2 as pb
from service_kit import errors
from service_kit.callers import MAY_READ_RUNS, MAY_RECORD
from service_kit.daemon import ServerOptions, run_server
from service_kit.service import Service
from tests.support.waiting import eventually

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["AccountingService"]


class Echo:
    """`GetRunUsage` does what its run id says: "NotFound:text" raises, "sleep:2" waits."""

    def __init__(self):
        self.calls = 0
        self.open_streams = 0
        self.problem = ""

    async def GetRunUsage(self, request, caller):
        self.calls += 1
        action, _, text = request.run_id.partition(":")
        if action == "sleep":
            await asyncio.sleep(float(text))
        elif action == "block":
            while not os.path.exists(text):
                time.sleep(0.02)
        elif action == "fall_ill":
            self.problem = text
        elif action == "environment":
            raise errors.NotFound(" ".join(os.environ))
        elif action == "interrupted":
            raise asyncio.CancelledError
        elif action == "bug":
            raise KeyError(text)
        elif action:
            raise getattr(errors, action)(text)
        return pb.GetRunUsageResponse()

    async def RecordEvents(self, requests, caller):
        self.open_streams += 1
        try:
            async for _ in requests:
                yield pb.RecordEventsResponse()
        finally:
            self.open_streams -= 1

    async def ReadOutput(self, request, caller):
        self.open_streams += 1
        try:
            while True:
                yield pb.ReadOutputResponse()
                if request.run_id:
                    raise errors.NotFound(request.run_id)
        finally:
            self.open_streams -= 1

    def __getattr__(self, name):
        return None

    async def check_ready(self):
        if self.problem:
            raise errors.Unavailable(self.problem)

    def service(self, drain=None):
        roles = {method.name: MAY_READ_RUNS for method in DESCRIPTOR.methods}
        roles |= {"RecordEvents": MAY_RECORD}
        return Service(DESCRIPTOR, self, roles, self.check_ready, drain)


@asynccontextmanager
async def open_echo():
    async def drain(seconds):
        await eventually(lambda: os.path.exists("drained"), seconds)

    yield Echo().service(drain)


if __name__ == "__main__":
    run_server(ServerOptions(**json.loads(sys.argv[1])), open_echo)
