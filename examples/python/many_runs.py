"""Watch one run, then start several at once. Run it from the examples folder."""

import asyncio

from runtally.client import AsyncClient, read_workflow


async def main() -> None:
    hello = read_workflow("hello")
    async with AsyncClient() as client:
        run = await client.start(hello)
        async for update in client.watch(run.run_id):
            for event in update.events:
                print(event.WhichOneof("payload"), event.node_id)

        names = ["Ada", "Grace", "Edsger"]
        starts = [client.start(hello, inputs={"name": name}, wait=True) for name in names]
        for run in await asyncio.gather(*starts):
            print(await client.output(run.run_id))


asyncio.run(main())
