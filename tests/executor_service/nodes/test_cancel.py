from tests.executor_service.nodes import projects

project = projects.project


async def test_cancel_gives_its_reason_and_nothing_later_starts(project):
    run = await project.run("""
        nodes:
          - {id: check, bash: echo dirty}
          - {id: stop, depends_on: [check], cancel: "the tree is $check.output"}
          - {id: after, depends_on: [stop], trigger_rule: all_done, bash: touch ran}
    """)
    assert run["status"] == "cancelled", run["error"]
    assert "the tree is dirty" in run["error"]
    assert not (project.folder / "ran").exists()
