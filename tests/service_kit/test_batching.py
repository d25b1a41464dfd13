import asyncio

from service_kit import batching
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


async def test_many_callers_that_come_back_one_by_one_share_a_batch_again(monkeypatch):
    for name in ("_GAP_SECONDS", "_GATHER_SECONDS", "_RETURN_SECONDS"):
        monkeypatch.setattr(batching, name, 600)
    sizes = []

    async def echo(items):
        sizes.append(len(items))
        return items

    async def come_late(item):
        for _ in range(20 * item):
            await asyncio.sleep(0)
        return await batcher.submit(item)

    batcher, many = Batcher(echo, 100), list(range(batching.MANY))
    for submit in (come_late, batcher.submit, come_late):
        assert await asyncio.gather(*map(submit, many)) == many
    assert sizes == [*[1] * len(many), len(many), len(many)]
