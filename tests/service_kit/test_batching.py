import asyncio

from service_kit.batching import Batcher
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


async def test_a_batch_ends_once_its_items_are_large_enough():
    batches = []

    async def echo(items):
        batches.append(items)
        return items

    await asyncio.gather(*map(Batcher(echo, 4, len).submit, ["a", "bc", "defgh", "i"]))
    assert batches == [["a", "bc", "defgh"], ["i"]]
