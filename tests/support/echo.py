"""A small servicer on the real accounting contract, for testing what hosts and calls services."""

import asyncio

from runtally_api.accounting.v1 import accounting_pb2 as pb
from service_kit import errors
from service_kit.service import Role, Service

DESCRIPTOR = pb.DESCRIPTOR.services_by_name["AccountingService"]


class Echo:
    """`GetRunUsage` does what its run id says: "NotFound:text" raises, "sleep:2" waits."""

    def __init__(self):
        self.calls = 0
        self.open_streams = 0
        self.problem = ""

    async def GetRunUsage(self, request, context):
        self.calls += 1
        action, _, text = request.run_id.partition(":")
        if action == "sleep":
            await asyncio.sleep(float(text))
        elif action == "bug":
            raise KeyError(text)
        elif action:
            raise getattr(errors, action)(text)
        return pb.GetRunUsageResponse()

    async def RecordEvents(self, requests, context):
        self.open_streams += 1
        try:
            async for _ in requests:
                yield pb.RecordEventsResponse()
        finally:
            self.open_streams -= 1

    async def ReadOutput(self, request, context):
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
        roles = {method.name: Role.READ for method in DESCRIPTOR.methods}
        roles |= {"RecordEvents": Role.WRITE}
        return Service(DESCRIPTOR, self, roles, self.check_ready, drain)
