import json
import sqlite3
from contextlib import closing

import pytest

from service_kit.home import home_dir
from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs, spend, states, tokens
from tests.support.waiting import eventually

project = projects.project


async def test_a_resumed_child_is_counted_once(project):
    project.workflow(
        "child",
        f"""
        nodes:
          - id: a
            bash: |
              {spend(40, 4)}
          - id: b
            depends_on: [a]
            bash: |
              test -e fixed && {spend(60, 6)} && echo done
    """,
    )
    run = await project.run(f"""
        nodes:
          - id: own
            bash: |
              {spend(10, 2)}
          - {{id: sub, depends_on: [own], workflow: child}}
    """)
    run = await project.resume(run)
    assert (run["status"], tokens(run["usage"])) == ("failed", (50, 6))
    project.write("fixed", "")
    run = await project.resume(run)
    assert (outputs(run)["sub"], tokens(run["metadata"]["usage"])) == ("done", (110, 12))
    (child,) = await project.children(run)
    assert tokens(child["metadata"]["usage"]) == (100, 10)


async def test_a_gate_in_a_child_pauses_the_parent(project):
    project.workflow("child", "nodes: [{id: ask, approval: {message: Hi, capture_response: true}}]")
    run = await project.run("nodes: [{id: sub, workflow: child}]")
    assert (run["status"], run["gate"]["message"]) == ("paused", "Hi")
    assert outputs(await project.decide(run, "approve", "hello")) == {"sub": "hello"}


async def test_a_child_that_is_missing_or_an_ancestor_fails_its_node(project):
    run = await project.run("""
        nodes: [{id: lost, workflow: nowhere}, {id: own, workflow: main}, {id: ok, bash: "true"}]
    """)
    assert states(run) == {"lost": "failed", "own": "failed", "ok": "completed"}
    assert "no workflow `nowhere`" in project.warnings[0]


async def test_reloading_runs_an_edited_child_again(project):
    project.workflow("child", "nodes: [{id: a, bash: echo old}]")
    run = await project.run("""
        nodes:
          - {id: sub, workflow: child}
          - {id: check, depends_on: [sub], bash: test $sub.output = new}
    """)
    project.workflow("child", "nodes: [{id: a, bash: echo new}]")
    assert (await project.resume(run))["status"] == "failed"
    assert (await project.resume(run, reload=True))["status"] == "completed"


def fan_out(items, keys=""):
    return f"""
        nodes:
          - id: list
            bash: |
              echo '{json.dumps(items)}'
          - id: each
            depends_on: [list]
            workflow: child
            fan_out: {{items: $list.output, {keys}}}
    """


FLAKY = f"""
    mutates_checkout: false
    nodes:
      - id: work
        bash: |
          echo $ARGUMENTS >> ran
          if [ $ARGUMENTS = good ]; then {spend(100, 10)}; echo fine
          elif [ -e fixed ]; then echo mended
          else {spend(50, 5)}; exit 1; fi
"""


async def test_a_fan_out_reports_a_failed_child_and_keeps_its_usage(project):
    project.workflow("child", FLAKY)
    run = await project.run(fan_out(["good", "bad"]))
    fine, failed = json.loads(outputs(run)["each"])
    assert (fine, failed["archon_failed"], failed["status"]) == ("fine", True, "failed")
    assert tokens(run["usage"]) == (150, 15)


async def test_resuming_a_fan_out_runs_only_the_children_that_failed(project):
    project.workflow("child", FLAKY)
    run = await project.run(fan_out(["bad", "good"], "join: all_success, max_parallel: 1"))
    assert "1 of 2 children" in run["error"]
    project.write("fixed", "")
    run = await project.resume(run)
    assert outputs(run)["each"] == '["mended","fine"]'
    assert project.lines("ran") == ["bad", "good", "bad"]


async def test_a_fan_out_is_refused_before_any_child_starts(project):
    project.workflow("child", "inputs: {known: }\nnodes: [{id: a, bash: touch ran}]")
    assert "not a JSON array" in (await project.run(fan_out({"a": 1})))["error"]
    assert "the limit is 10,000" in (await project.run(fan_out([0] * 10_001)))["error"]
    assert "did not start" in (await project.run(fan_out([1], "as: unknown")))["error"]
    assert not (project.folder / "ran").exists()


async def test_children_that_would_change_one_checkout_take_turns_in_order(project):
    project.workflow("child", "nodes: [{id: a, bash: echo $ARGUMENTS >> ran; echo end >> ran}]")
    await project.run(fan_out([1, 2, 3]))
    assert project.lines("ran") == ["1", "end", "2", "end", "3", "end"]


async def test_cancelling_a_parent_stops_its_children_and_keeps_their_usage(project):
    project.workflow(
        "child",
        f"""
        mutates_checkout: false
        nodes:
          - id: work
            bash: |
              {spend(40, 4)}; touch started-$ARGUMENTS; sleep 60
    """,
    )
    project.workflow("main", fan_out(list(range(50)), "max_parallel: 2"))
    async with project.client() as client:
        started = await project.start(client, wait=False)
        await eventually(lambda: len(list(project.folder.glob("started-*"))) == 2)
        await client.cancel(started.run_id, wait=True)
        run = await project.view(client, started.run_id)
    assert (run["status"], tokens(run["metadata"]["usage"])) == ("cancelled", (80, 8))
    assert [child["status"] for child in await project.children(run)] == ["cancelled"] * 2


async def test_runs_below_children_that_change_nothing_still_take_turns(project):
    project.workflow("leaf", "nodes: [{id: a, bash: mkdir busy && sleep 0.2 && rmdir busy}]")
    project.workflow("child", "mutates_checkout: false\nnodes: [{id: a, workflow: leaf}]")
    assert (await project.run(fan_out([1, 2], "join: all_success")))["status"] == "completed"


async def test_reloading_takes_a_fanned_out_childs_new_result_node(project):
    nodes = "nodes: [{id: a, bash: echo a}, {id: b, bash: test -e $ARGUMENTS && echo b}]"
    project.workflow("child", f"returns: a\n{nodes}")
    project.write("one", "")
    run = await project.run(fan_out(["one", "two"], "join: all_success, max_parallel: 1"))
    project.workflow("child", f"returns: b\n{nodes}")
    project.write("two", "")
    assert outputs(await project.resume(run, reload=True))["each"] == '["b","b"]'


@pytest.mark.parametrize(
    ("child", "outcome"),
    [
        ("""bash: 'echo {\\"ok\\": false}'""", "failed"),
        ("""bash: 'echo {\\"ok\\": true}'""", "succeeded"),
        ("""bash: 'echo {\\"ok\\": \\"no\\"}', output_format: {type: object}""", None),
        ("bash: 'echo [1]', output_format: {type: array}", None),
    ],
)
async def test_a_childs_result_sets_the_outcome_only_by_its_boolean(project, child, outcome):
    project.workflow("child", f"nodes: [{{id: a, {child}}}]")
    run = await project.run("""
        returns: sub
        outcome_field: ok
        nodes:
          - id: sub
            workflow: child
            output_format: {properties: {ok: {type: boolean}}, required: [ok]}
    """)
    assert (run["status"], run["outcome"]) == ("completed", outcome)


def back_up_executor():
    """Returns the function that restores it."""
    backup = sqlite3.connect(":memory:")
    with closing(sqlite3.connect(home_dir() / "executor.db")) as database:
        database.backup(backup)

    def restore():
        with closing(backup), closing(sqlite3.connect(home_dir() / "executor.db")) as database:
            backup.backup(database)

    return restore


async def test_after_a_restore_a_parent_goes_on_with_the_child_that_replaced_another(project):
    project.workflow(
        "child",
        """
        nodes:
          - {id: draft, bash: "echo x >> drafts; wc -l < drafts"}
          - {id: ask, depends_on: [draft], approval: {message: "Ship $draft.output?"}}
    """,
    )
    run = await project.run("""
        nodes: [{id: own, bash: test -e fixed}, {id: sub, depends_on: [own], workflow: child}]
    """)
    restore = back_up_executor()
    project.write("fixed", "")
    assert (await project.resume(run))["gate"]["message"] == "Ship 1?"
    assert (await project.decide(run, "reject"))["status"] == "failed"
    assert (await project.resume(run))["gate"]["message"] == "Ship 2?"
    restore()
    assert (await project.resume(run))["gate"]["message"] == "Ship 2?"


async def test_after_a_restore_a_parent_does_not_take_the_result_of_a_forgotten_edit(project):
    project.workflow("child", "nodes: [{id: work, bash: echo first}]")
    run = await project.run("nodes: [{id: sub, workflow: child}, {id: last, bash: 'false'}]")
    restore = back_up_executor()
    project.workflow("child", "nodes: [{id: work, bash: echo edited}]")
    assert outputs(await project.resume(run, reload=True)) == {"sub": "edited"}
    restore()
    assert outputs(await project.resume(run)) == {"sub": "first"}


async def test_a_run_that_completes_cancels_what_is_paused_below_a_failed_child(project):
    project.workflow("inner", "nodes: [{id: ask, approval: {message: Hi}}]")
    project.workflow(
        "child",
        """
        nodes:
          - {id: check, always_run: true, bash: test ! -e broken}
          - {id: sub, depends_on: [check], workflow: inner}
    """,
    )
    run = await project.run("nodes: [{id: sub, workflow: child}]")
    project.write("broken", "")
    assert (await project.resume(run))["status"] == "failed"
    project.workflow("main", "nodes: [{id: other, bash: 'true'}]")
    assert (await project.resume(run, reload=True))["status"] == "completed"
    (child,) = await project.children(run)
    (inner,) = await project.children(child)
    assert (child["status"], inner["status"]) == ("failed", "cancelled")
