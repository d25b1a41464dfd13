import asyncio
import math
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from executor_service.graph.outcomes import Completed, Failed, Skipped
from service_kit.errors import InvalidArgument
from tests.support.steps import RecordingAttempt, load_node, run_node
from tests.support.waiting import eventually

SYNC_AND_ASYNC = pytest.mark.parametrize("define", ["def", "async def"])


async def call(body, directory, define="def", keys=None, **options):
    source = f"import asyncio, subprocess, sys, threading, time\n{define} run(context):\n"
    (directory / "steps.py").write_text(source + textwrap.indent(textwrap.dedent(body), "    "))
    return await run_node({"call": "steps:run", **(keys or {})}, directory, **options)


@SYNC_AND_ASYNC
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return 'text\\n'", Completed("text\n")),
        ("pass", Completed("")),
        ("return {'é': (1.0, None)}", Completed('{"é":[1,null]}', structured=True)),
        ("return '\\ud800'", Completed("?")),
        ("raise ValueError('no good')", Failed("ValueError: no good")),
        ("sys.exit(3)", Failed("SystemExit: 3")),
        ("raise asyncio.CancelledError", Failed("CancelledError")),
    ],
)
async def test_outcomes(define, body, expected, tmp_path):
    assert await call(body, tmp_path, define) == expected


@pytest.mark.parametrize("starter", ["gather", "create_task"])
async def test_an_exit_in_a_task_of_the_function_fails_only_its_node(starter, tmp_path):
    body = f"async def main(): sys.exit(2)\nawait asyncio.{starter}(main())"
    outcome = await call(body, tmp_path, "async def")
    assert outcome == Failed("RuntimeError: a task called sys.exit(2)")


@pytest.mark.filterwarnings("error")
async def test_tasks_of_a_function_give_results_and_can_be_cancelled(tmp_path):
    body = """
        asyncio.create_task(asyncio.sleep(600)).cancel()
        return await asyncio.create_task(asyncio.sleep(0, "done"), name="own")
    """
    assert await call(body, tmp_path, "async def") == Completed("done")


async def test_an_async_function_behind_a_plain_wrapper_is_awaited(tmp_path):
    assert await call("return asyncio.sleep(0, 'awaited')", tmp_path) == Completed("awaited")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return object()", "must return text, a JSON value or None"),
        ("return 'x' * ((64 << 20) + 1)", "limit of 64 MiB"),
    ],
)
async def test_a_result_that_cannot_be_an_output_fails(body, cause, tmp_path):
    assert cause in (await call(body, tmp_path)).error


@SYNC_AND_ASYNC
async def test_the_traceback_goes_to_the_transcript(define, tmp_path):
    attempt = RecordingAttempt()
    await call("context.log('dividing')\n1 / 0", tmp_path, define, attempt=attempt)
    assert attempt.transcript.startswith("dividing\nTraceback")
    assert attempt.transcript.count("File ") == 1
    assert 'steps.py", line 4' in attempt.transcript


async def test_the_context(tmp_path):
    body = """
        context.inputs["list"].append(2)
        return [context.run_id, context.message, context.inputs, dict(context.outputs)]
    """
    inputs = {"list": [1]}
    outcome = await call(
        body,
        tmp_path,
        keys={"with": {"n": "$a.output.n"}},
        outputs={"a": '{"n":2}', "b": Skipped("when")},
        message="hi",
        inputs=inputs,
    )
    assert outcome.output == r'["run-1","hi",{"list":[1,2],"n":2},{"a":"{\"n\":2}"}]'
    assert inputs == {"list": [1]}


async def test_a_child_can_be_given_the_attempts_mark(tmp_path):
    attempt = RecordingAttempt()
    body = "return subprocess.check_output(['env'], env=context.environment, text=True)"
    outcome = await call(body, tmp_path, attempt=attempt)
    assert attempt.process_mark["RUNTALLY_MARK_TEST"] in outcome.output


async def test_each_report_is_one_response_and_survives_a_failure(tmp_path):
    body = """
        context.report_usage(input_tokens=40, output_tokens=4, model="m", cache_read_tokens=8)
        context.report_usage(input_tokens="40", output_tokens=4)
        raise RuntimeError
    """
    attempt = RecordingAttempt()
    assert await call(body, tmp_path, attempt=attempt) == Failed("RuntimeError")
    good, bad = attempt.reports
    assert (good.model, good.input_tokens, good.cache_read_tokens) == ("m", 40, 8)
    assert math.isnan(bad.input_tokens)


async def test_a_blocked_function_holds_up_neither_the_loop_nor_its_stop(tmp_path):
    body = """
        context.log("waiting")
        while not context.stopped:
            time.sleep(0.01)
        context.report_usage(input_tokens=1, output_tokens=1)
    """
    attempt = RecordingAttempt()
    node = asyncio.create_task(call(body, tmp_path, attempt=attempt))
    await eventually(lambda: attempt.logged)
    node.cancel()
    with pytest.raises(asyncio.CancelledError):
        await node
    attempt.stopped = True
    await eventually(lambda: attempt.reports)


async def test_a_chain_uses_one_thread_and_parallel_nodes_one_each(tmp_path):
    threads = {await call("return threading.get_ident()", tmp_path) for _ in range(20)}
    assert len(threads) == 1
    (tmp_path / "meet.py").write_text(
        "import threading\nbarrier = threading.Barrier(50)\ndef run(): return barrier.wait(60)"
    )
    outcomes = await asyncio.gather(*(run_node({"call": "meet:run"}, tmp_path) for _ in range(50)))
    assert {int(outcome.output) for outcome in outcomes} == set(range(50))


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent:run", "cannot import absent:run: ModuleNotFoundError"),
        ("fine:absent", "has no attribute 'absent'"),
        ("fine:value", "fine:value is not a function"),
        ("leaves:run", "cannot import leaves:run: SystemExit"),
    ],
)
async def test_a_function_that_cannot_be_had_sends_nothing(target, cause, tmp_path):
    (tmp_path / "fine.py").write_text("value = 1")
    (tmp_path / "leaves.py").write_text("raise SystemExit")
    attempt = RecordingAttempt()
    assert cause in (await run_node({"call": target}, tmp_path, attempt=attempt)).error
    assert not attempt.sent


@pytest.mark.parametrize("target", ["steps", "steps.run", "steps:", "a/b.py:run", "a:b:c"])
def test_a_malformed_name_is_refused_at_load(target):
    with pytest.raises(InvalidArgument, match=r"package\.module:function"):
        load_node({"call": target})


def test_a_function_that_never_returns_does_not_keep_the_process(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time\ndef run(context):\n    context.log('in')\n    time.sleep(600)"
    )
    program = """
        import asyncio, pathlib, sys
        from tests.support.steps import RecordingAttempt, run_node
        from tests.support.waiting import eventually
        async def main():
            attempt, project = RecordingAttempt(), pathlib.Path(sys.argv[1])
            node = asyncio.create_task(run_node({"call": "stuck:run"}, project, attempt=attempt))
            await eventually(lambda: attempt.logged)
        asyncio.run(main())
    """
    command = [sys.executable, "-c", textwrap.dedent(program), tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=60)
