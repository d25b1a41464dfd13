import asyncio

from executor_service.functions.tasks import containing_exits


async def test_a_programs_own_task_factory_goes_on_making_its_tasks():
    made = []

    def own_factory(loop, work, **options):
        made.append(asyncio.Task(work, loop=loop, **options))
        return made[-1]

    async def start_a_task():
        return asyncio.create_task(asyncio.sleep(0))

    asyncio.get_running_loop().set_task_factory(own_factory)
    tasks = [await containing_exits(start_a_task()) for _ in range(2)] + [await start_a_task()]
    await asyncio.gather(*tasks)
    assert made == tasks
