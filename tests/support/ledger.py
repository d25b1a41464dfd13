"""The accounting service behind real gRPC, and short ways to write its events."""

import tempfile
from contextlib import asynccontextmanager
from datetime import datetime

from accounting_service.app import open_accounting
from runtally_api.accounting.v1 import accounting_pb2 as pb
from runtally_api.accounting.v1 import budgets_pb2, spend_pb2
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.accounting.v1.events_pb2 import Event, Usage
from service_kit.channels import open_aio_channel, rpc_errors
from service_kit.serving import serve

# "cent" costs $0.01 for each input token, so that a test can spend round amounts.
PRICES = """\
models:
  m-5: {input: 3, output: 15, cache_read: 0.30, cache_write: 3.75, cache_write_1h: 6}
  tiered:
    input: 3
    output: 15
    cache_read: 0.30
    tiers: [{above: 200000, input: 6, cache_read: 0.60}]
  no-cache-rates: {input: 3, output: 15}
  cent: {input: 10000, output: 0}
"""


def at(text):
    return datetime.fromisoformat(text if "+" in text else f"{text}+00:00")


def usage(input_tokens, output_tokens, response_id="", model="m-5", **more):
    return Usage(
        model=model,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        response_id=response_id,
        **more,
    )


def cents(amount, response_id="r", **more):
    return usage(amount, 0, response_id, "cent", **more)


def figures(totals):
    """Such as "100/10 $0.00045", with ">=" before a lower bound and "?" for what is unknown."""
    tokens = "?"
    if totals.HasField("input_tokens"):
        tokens = f"{'' if totals.complete else '>='}{totals.input_tokens}/{totals.output_tokens}"
    if not totals.HasField("cost_usd"):
        return f"{tokens} $?"
    return f"{tokens} {'' if totals.cost_complete else '>='}${totals.cost_usd}"


class Script:
    """Writes one invocation's events, as the executor does."""

    def __init__(self, run_id="r", invocation=1, time=None, **origin):
        self.run_id, self.invocation, self.time = run_id, invocation, time
        self.events = []
        self._taken = 0
        self.add(invocation_started=origin)

    def add(self, node_id="", attempt=1, **fields):
        event = Event(
            run_id=self.run_id,
            invocation=self.invocation,
            sequence=len(self.events) + 1,
            node_id=node_id,
            attempt=attempt,
            time=self.time,
            **fields,
        )
        self.events.append(event)
        return self

    def start(self, node_id, provider="claude", **where):
        return self.add(node_id, node_started={"kind": "prompt", "provider": provider}, **where)

    def report(self, node_id, *responses, **where):
        return self.add(node_id, usage_reported={"responses": responses}, **where)

    def complete(self, node_id, *responses, output="", **where):
        end = {"responses": responses, "all_reported": True, "output": output}
        return self.add(node_id, node_completed=end, **where)

    def fail(self, node_id, *responses, **where):
        end = {"responses": responses, "all_reported": True, "error": "it broke"}
        return self.add(node_id, node_failed=end, **where)

    def stop(self, node_id, reason, **where):
        return self.add(node_id, node_stopped={"reason": f"STOP_REASON_{reason}"}, **where)

    def call(self, node_id, *responses, output="", **where):
        return self.start(node_id, **where).complete(node_id, *responses, output=output, **where)

    def end(self, status="completed"):
        return self.add(invocation_ended={"status": status})

    def take(self):
        """The events added since the last time."""
        events, self._taken = self.events[self._taken :], len(self.events)
        return events


class Ledger:
    """A client that raises RuntallyError."""

    def __init__(self, stub):
        self.stub = stub

    async def ask(self, method, **fields):
        module = next(m for m in (pb, spend_pb2, budgets_pb2) if hasattr(m, f"{method}Request"))
        with rpc_errors():
            return await getattr(self.stub, method)(getattr(module, f"{method}Request")(**fields))

    async def pages(self, method, **fields):
        pages = [await self.ask(method, **fields)]
        while token := pages[-1].next_page_token:
            pages.append(await self.ask(method, page_token=token, **fields))
        return pages

    async def send_batches(self, batches):
        requests = (pb.RecordEventsRequest(events=batch) for batch in batches)
        with rpc_errors():
            return [response async for response in self.stub.RecordEvents(requests)]

    async def send(self, *items):
        """One request, of events and of what is new in scripts."""
        events = [
            e for item in items for e in (item.take() if isinstance(item, Script) else [item])
        ]
        return (await self.send_batches([events]))[0]

    async def total(self, run_id="r", **fields):
        return figures((await self.ask("GetRunUsage", run_id=run_id, **fields)).usage)

    async def calls(self, run_id="r", **fields):
        pages = await self.pages("ListCalls", run_id=run_id, **fields)
        return [call for page in pages for call in page.calls]

    async def nodes(self, run_id="r", **fields):
        pages = await self.pages("GetResumeSnapshot", run_id=run_id, **fields)
        return [node for page in pages for node in page.nodes]

    async def spend(self, by="model", **fields):
        pages = await self.pages("GetSpend", by=by, **fields)
        return {row.key: figures(row.usage) for page in pages for row in page.rows}

    async def output(self, node_id, run_id="r"):
        with rpc_errors():
            parts = self.stub.ReadOutput(pb.ReadOutputRequest(run_id=run_id, node_id=node_id))
            return "".join([part.text async for part in parts])


@asynccontextmanager
async def open_ledger(database_url, prices_file, **options):
    with tempfile.TemporaryDirectory() as folder:
        async with (
            open_accounting(database_url, prices_file, **options) as service,
            serve([service], f"unix:{folder}/socket") as address,
            open_aio_channel(address) as channel,
        ):
            yield Ledger(AccountingServiceStub(channel))
