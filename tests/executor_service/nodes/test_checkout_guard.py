import subprocess

from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import states, tokens

project = projects.project


async def test_only_a_nodes_own_changes_fail_it(project, model_server):
    project.write(".gitignore", "ignored\n")
    project.write("draft/notes", "already untracked\n")
    subprocess.run(["git", "init", "-q", "-b", "main"], cwd=project.folder, check=True)
    commit = [
        "git",
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@example.com",
        "commit",
        "-qm",
        "first",
    ]
    subprocess.run([*commit, "--allow-empty"], cwd=project.folder, check=True)
    run = await project.run("""
        provider: anthropic
        model: claude-sonnet-4-6
        nodes:
          - {id: reads, mutates_checkout: false, bash: sleep 0.3; touch ignored $ARTIFACTS_DIR/x}
          - {id: asks, mutates_checkout: false, prompt: "[[model in=10 out=1]]"}
          - {id: writes, bash: for n in 1 2 3; do sleep 0.1; touch made$n; done}
          - id: cheats
            depends_on: [reads, asks, writes]
            mutates_checkout: false
            retry: {max_attempts: 1, on_error: all}
            bash: echo same > draft/notes; echo >> ignored
    """)
    assert states(run) == dict.fromkeys(["reads", "asks", "writes"], "completed") | {
        "cheats": "failed"
    }
    assert run["error"].endswith("changed while it ran: draft/notes")
    assert len(project.lines("ignored")) == 1
    assert tokens(run["usage"]) == model_server.billed() == (10, 1)


async def test_outside_git_it_fails_before_the_work(project):
    run = await project.run("nodes: [{id: a, mutates_checkout: false, bash: touch ran}]")
    assert "only in a git repository" in run["error"]
    assert not (project.folder / "ran").exists()
