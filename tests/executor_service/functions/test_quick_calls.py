import asyncio
import threading
from functools import partial

from executor_service.functions.quick_calls import in_shared_thread


async def test_each_caller_gets_its_own_result_from_another_thread():
    def work(number):
        return number, threading.current_thread() is threading.main_thread()

    results = await asyncio.gather(*[in_shared_thread(partial(work, n)) for n in range(500)])
    assert results == [(n, False) for n in range(500)]


async def test_one_that_blocks_holds_up_neither_the_others_nor_the_loop():
    released = threading.Event()
    calls = [lambda: "before", partial(released.wait, 60), lambda: "after"]
    before, blocked, after = map(in_shared_thread, calls)
    assert (await before, await after, blocked.done()) == ("before", "after", False)
    released.set()
    assert await blocked is True
