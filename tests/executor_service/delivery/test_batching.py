import asyncio

from executor_service.delivery import batching, gathering
from executor_service.delivery.batching import Batcher
from service_kit.errors import Unavailable


def submit_together(handle, items):
    batcher = Batcher(handle, 100)
    return asyncio.gather(*map(batcher.submit, items), return_exceptions=True)


async def test_a_bad_item_fails_alone():
    async def parse(texts):
        return [int(text) for text in texts]

    first, second, bad, last = await submit_together(parse, ["1", "2", "x", "4"])
    assert (first, second, type(bad), last) == (1, 2, ValueError, 4)


async def test_a_batch_that_may_have_been_committed_is_not_made_again():
    batches, outage = [], Unavailable("the connection was cut")

    async def fail(items):
        batches.append(items)
        raise outage

    assert await submit_together(fail, [1, 2]) == [outage, outage]
    assert batches == [[1, 2]]


async def test_a_crowd_that_comes_back_one_by_one_shares_a_batch_again(monkeypatch):
    monkeypatch.setattr(batching, "_RETURN_SECONDS", 600)
    monkeypatch.setattr(batching, "_GATHER_SECONDS", 600)
    monkeypatch.setattr(gathering, "_GAP_SECONDS", 0.5)
    monkeypatch.setattr(gathering, "_LULL_SECONDS", 0)
    sizes = []

    async def echo(items):
        sizes.append(len(items))
        return items

    async def straggle(item):
        for _ in range(20 * item):
            await asyncio.sleep(0)
        return await batcher.submit(item)

    batcher, crowd = Batcher(echo, 100), list(range(gathering.CROWD))
    assert await asyncio.gather(*map(straggle, crowd)) == crowd
    await asyncio.gather(*map(batcher.submit, crowd))
    assert await asyncio.gather(*map(straggle, crowd)) == crowd
    assert await batcher.submit("last") == "last"
    assert sizes == [*[1] * len(crowd), len(crowd), len(crowd), 1]
