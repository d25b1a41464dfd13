import asyncio
import sqlite3
import sys
import textwrap
from contextlib import AsyncExitStack, asynccontextmanager, closing
from datetime import UTC, datetime
from pathlib import Path

import pytest

from accounting_service.app import open_accounting
from runtally.client import Client
from runtally.recorder import AsyncRecorder, Recorder
from runtally.recorder.spool import Spool
from runtally_api.accounting.v1.accounting_pb2 import GetRunUsageRequest
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from service_kit.channels import open_aio_channel
from service_kit.errors import FailedPrecondition, InvalidArgument, Unavailable
from service_kit.home import home_dir
from service_kit.serving import serve
from tests.support.cli import Cli
from tests.support.ledger import Ledger, Script, figures, usage

EXAMPLES = Path(__file__).parents[3] / "examples"
USED = {"model": "claude-sonnet-4-6", "input_tokens": 10, "output_tokens": 1}


@pytest.fixture
def accounting(tmp_path_factory, monkeypatch):
    """Starts the service that recorders are pointed at, always on the same database."""
    folder = tmp_path_factory.mktemp("a")
    monkeypatch.setenv("RUNTALLY_ACCOUNTING", f"unix:{folder}/s")

    @asynccontextmanager
    async def started():
        async with (
            open_accounting(f"sqlite:///{folder}/ledger.db", None) as service,
            serve([service], f"unix:{folder}/s") as address,
            open_aio_channel(address) as channel,
        ):
            yield Ledger(AccountingServiceStub(channel))

    return started


@pytest.fixture
async def ledger(accounting):
    async with accounting() as opened:
        yield opened


async def program(code):
    header = f"import os\nfrom runtally.recorder import Recorder\nUSED = {USED}\n"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", header + textwrap.dedent(code)
    )
    return await process.wait()


async def test_a_compaction_inside_a_response_counts_too(ledger):
    compaction = {"type": "compaction", "input_tokens": 5000, "output_tokens": 300}
    counts = {"input_tokens": 100, "output_tokens": 20, "iterations": [compaction]}
    response = {"model": "claude-haiku-4-5", "usage": counts}
    async with AsyncRecorder("r", labels={"team": "a"}) as recorder:
        await recorder.record(response)
        async with recorder.step("draft") as step:
            await step.record(response, response_id="streamed")
            await step.record(response, response_id="streamed")

    assert await ledger.spend("label:team") == {"a": "10200/640 $0.0134"}


async def test_responses_and_steps_are_each_counted_once(ledger):
    big = "é" * 3_000_000
    async with AsyncRecorder("r", workflow="w", labels={"team": "a"}) as recorder:
        await asyncio.gather(*(recorder.record(USED) for _ in range(3)))
        async with recorder.step("draft") as step:
            await step.record(USED)
            await step.record(USED | {"output_tokens": 0}, response_id="streamed")
            await step.record(USED, response_id="streamed")
            step.output = big
        async with recorder.step("lint", spends_nothing=True):
            pass

    assert await ledger.spend("label:team") == {"a": "50/5 $0.000225"}
    assert figures((await ledger.ask("GetSpend")).waste.total) == "0/0 $0"
    assert await ledger.output("draft") == big
    with closing(sqlite3.connect(home_dir() / "recorder.db")) as spool:
        assert not spool.execute("SELECT 1 FROM events UNION SELECT 1 FROM writers").fetchall()


@pytest.mark.parametrize("error", [TimeoutError, asyncio.CancelledError])
async def test_a_step_that_raises_keeps_its_usage_as_a_lower_bound(ledger, error):
    with pytest.raises(error):
        async with AsyncRecorder("r") as recorder, recorder.step("a") as step:
            await step.record(USED)
            raise error
    assert await ledger.total() == ">=10/1 >=$0.000045"
    [run] = (await ledger.ask("ListRecordedRuns")).runs
    assert run.status == ("failed" if error is TimeoutError else "cancelled")


async def test_ctrl_c_in_the_middle_of_a_write_keeps_the_response(ledger):
    code = """
        import signal, threading, time
        from runtally.recorder.spool import Spool
        signal.signal(signal.SIGINT, signal.default_int_handler)
        append = Spool.append

        def interrupted(*arguments):
            Spool.append = append
            append(*arguments)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.1)

        try:
            with Recorder("r") as recorder:
                Spool.append = interrupted
                recorder.record(USED)
        except KeyboardInterrupt:
            raise SystemExit(130)
    """
    assert await program(code) == 130
    assert await ledger.total() == "10/1 $0.000045"
    [run] = (await ledger.ask("ListRecordedRuns")).runs
    assert run.status == "cancelled"


async def test_a_response_can_be_recorded_as_the_program_exits(ledger):
    code = """
        import atexit
        atexit.register(Recorder("r").__enter__().record, USED)
    """
    assert await program(code) == 0
    async with AsyncRecorder("next"):
        pass
    assert await ledger.total() == ">=10/1 >=$0.000045"


async def test_a_step_or_response_without_usage_is_unknown_rather_than_free(ledger):
    async with AsyncRecorder("step") as recorder, recorder.step("a"):
        pass
    async with AsyncRecorder("response") as recorder:
        await recorder.record(None)
    assert [await ledger.total("step"), await ledger.total("response")] == ["? $?", "? $?"]


async def test_events_outlive_accounting_being_down_and_a_killed_process(accounting):
    with pytest.warns(UserWarning, match="some events of run r are not delivered yet"):
        async with AsyncRecorder("r", close_timeout=0.05) as recorder:
            await recorder.record(USED)
    killed = """
        with Recorder("r") as recorder, recorder.step("a") as step:
            recorder.record(USED)
            step.record(USED)
            os.kill(os.getpid(), 9)
    """
    assert await program(killed) == -9

    async with AsyncExitStack() as later, AsyncRecorder("r") as recorder:
        await recorder.record(USED)
        assert not await recorder.flush(0.05)
        ledger = await later.enter_async_context(accounting())
        assert await recorder.flush(60)
        assert await ledger.total() == ">=40/4 >=$0.00018"
        assert [call.invocation for call in await ledger.calls()] == [1, 2, 2, 3]


async def test_totals_are_a_lower_bound_until_the_end_has_arrived(ledger):
    async with AsyncRecorder("r", close_timeout=60) as recorder:
        await recorder.record(USED)
        assert await recorder.flush(60)
        totals = await ledger.ask("GetRunUsage", run_id="r")
        by_node = (await ledger.ask("GetRunBreakdown", run_id="r")).by_node
        spend = (await ledger.ask("GetSpend")).total
        for total in (totals.usage, totals.completed_usage, by_node["model"], spend):
            assert figures(total) == ">=10/1 >=$0.000045"
        # Missing events would keep a parent run from being resumed.
        assert totals.missing_events == 0
    assert await ledger.total() == figures((await ledger.ask("GetSpend")).total) == "10/1 $0.000045"


async def test_recording_under_an_executed_runs_id_leaves_its_next_invocation_free(ledger):
    await ledger.send(Script().call("a", usage(40, 4, model=USED["model"])).end("failed"))
    for _ in range(2):
        async with AsyncRecorder("r", close_timeout=60) as recorder:
            await recorder.record(USED)
    await ledger.send(Script(invocation=2).call("b", usage(60, 6, model=USED["model"])))

    assert await ledger.total() == "120/12 $0.00054"


async def test_events_whose_acknowledgement_was_lost_count_once(ledger, monkeypatch):
    remove, lost = Spool.remove, set()

    def remove_the_second_time(spool, writer, sequence):
        if (sequence > 1) not in lost:
            lost.add(sequence > 1)
            raise Unavailable("the disk is full")
        remove(spool, writer, sequence)

    monkeypatch.setattr(Spool, "remove", remove_the_second_time)
    async with AsyncRecorder("r", close_timeout=60) as recorder:
        await recorder.record(USED)
    assert (len(lost), await ledger.total()) == (2, "10/1 $0.000045")
    assert (await ledger.ask("ListRecordedRuns")).runs[0].invocation == 1


@pytest.mark.parametrize("homes", [1, 8])
async def test_recorders_that_share_a_run_id_never_collide(ledger, tmp_path, homes):
    async def work(number):
        async with AsyncRecorder("r", home=tmp_path / str(number % homes), close_timeout=60) as one:
            for _ in range(5):
                await one.record(USED)

    await asyncio.gather(*map(work, range(8)))

    assert await ledger.total() == "400/40 $0.0018"
    assert {call.invocation for call in await ledger.calls()} == set(range(1, 9))


async def test_processes_and_their_threads_share_a_run_id(ledger):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        with Recorder("r", close_timeout=60) as recorder, ThreadPoolExecutor(4) as threads:
            list(threads.map(recorder.record, [USED] * 20))
    """
    assert await asyncio.gather(*(program(code) for _ in range(3))) == [0, 0, 0]
    assert await ledger.total() == "600/60 $0.0027"


async def test_a_busy_neighbour_does_not_hold_up_a_flush(ledger):
    async def keep_recording(recorder):
        while True:
            await recorder.record(USED)

    async with AsyncRecorder("busy", close_timeout=60) as busy, AsyncRecorder("r") as recorder:
        recording = asyncio.create_task(keep_recording(busy))
        await recorder.record(USED)
        assert await recorder.flush(60) and await busy.flush(60)
        recording.cancel()
        await asyncio.wait([recording])
    assert await ledger.total() == "10/1 $0.000045"


async def test_a_sub_run_counts_in_its_parent(ledger):
    async with AsyncRecorder("r"), AsyncRecorder("child", parent_run_id="r") as child:
        await child.record(USED)
    assert await ledger.total() == "10/1 $0.000045"


def test_mistakes_are_refused_at_once_and_leave_no_gap():
    with pytest.raises(InvalidArgument, match="run_id is required"), Recorder(""):
        pass
    with Recorder("r", close_timeout=60) as recorder:
        with pytest.raises(InvalidArgument, match="node_id is required"):
            recorder.record(USED, node="")
        recorder.record(USED)
    with pytest.raises(FailedPrecondition, match="not open"):
        recorder.record(USED)

    with Client() as client:
        totals = client.call(lambda c: c.accounting.GetRunUsage(GetRunUsageRequest(run_id="r")))
    assert figures(totals.usage) == "10/1 $0.000045"


@pytest.mark.parametrize("example", ["record_anthropic.py", "record_openai.py"])
def test_the_examples_record_what_the_server_billed(example, tmp_path, scrubbed_env, model_server):
    with Cli(tmp_path, scrubbed_env) as cli:
        done = cli.spawn(EXAMPLES / example, program=[sys.executable]).finish()
        run = cli.json("show", done.stdout.split()[-1])
    usage = run["usage"]
    assert done.stderr == ""
    assert (usage["input_tokens"], usage["output_tokens"]) == model_server.billed() > (0, 0)
    assert (run["status"], usage["cost_complete"]) == ("completed", True)


async def test_paid_work_is_kept_whatever_describes_it(ledger):
    async with AsyncRecorder("r") as recorder:
        for node, output in {"none": None, "number": 7}.items():
            async with recorder.step(node) as step:
                await step.record(USED, response_id=1)
                step.output = output
        await recorder.record({"input_tokens": 10, "output_tokens": 1}, model=None)
    assert await ledger.total() == "30/3 >=$0.00009"
    assert (await ledger.output("none"), await ledger.output("number")) == ("", "7")


async def test_a_mistake_is_named_before_any_work_is_done(ledger):
    for named, arguments in {
        "run_id": {"run_id": 42},
        "labels": {"run_id": "r", "labels": {"ticket": 42}},
        "not an address": {"run_id": "r", "accounting": "http://127.0.0.1:1"},
    }.items():
        with pytest.raises(InvalidArgument, match=named):
            await AsyncRecorder(**arguments).__aenter__()
    async with AsyncRecorder("r") as recorder:
        with pytest.raises(InvalidArgument, match="iteration"):
            await recorder.step("a", iteration=1).__aenter__()


async def test_a_response_counts_once_and_on_its_own_day(ledger):
    answer = {"id": "chatcmpl-B9MBs8CjcvOU2jLn4n570S5q", "created": 1780000000, "usage": USED}
    from_a_gateway = {"id": "chatcmpl-1", "created": 0, "usage": USED}
    for run_id in ("first", "second"):
        async with AsyncRecorder(run_id, user="ada") as recorder:
            await recorder.record(answer)
            async with recorder.step("a") as step:
                await step.record(answer)
                for _ in range(2):
                    await step.record(from_a_gateway, time=datetime(2026, 3, 4, tzinfo=UTC))
            with pytest.raises(InvalidArgument, match="datetime"):
                await recorder.record(answer, time="yesterday")
    days = await ledger.spend("day", where=[{"key": "user", "value": "ada"}])
    tokens = {day: each.split()[0] for day, each in days.items()}
    assert tokens == {"2026-03-04": "40/4", "2026-05-28": "10/1"}
