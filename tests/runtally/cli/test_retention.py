import os
from pathlib import Path

from tests.support.cli import RUNTALLY

# Permissions bind root only without these capabilities.
UNPRIVILEGED = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]


def test_clean_keeps_uncommitted_work_and_prune_spares_what_can_be_resumed(cli):
    cli.workflow("w", "nodes: [{id: a, bash: 'eval \"$ARGUMENTS\"'}]")
    cli.make_repository()
    idle, busy = (Path(cli.json("run", "w", work)["directory"]) for work in ("true", "touch new"))
    cli("run", "w", "false", status=1)

    assert f"Would remove {idle}" in cli("clean", "--older-than", 0, "--dry-run").stdout
    assert idle.exists()
    assert f"Kept {busy}" in cli("clean", "--older-than", 0).stdout
    assert (idle.exists(), busy.exists()) == (False, True)

    assert cli("prune", "--older-than", 0).stdout == "Pruned 2 runs.\n"
    cli("cancel", "last", "--abandon")
    assert cli.json("prune", "--older-than", 0)["pruned_runs"] == 1


def test_prune_removes_read_only_artifacts_and_says_what_it_cannot(cli):
    cli.write("theirs/file", "kept").parent.chmod(0o555)
    fill = "mkdir -p a/b; touch a/b/c; ln -s $OLDPWD/theirs a/link; chmod 0 a/b; chmod 555 a ."
    cli.workflow("w", f"nodes: [{{id: a, bash: 'cd $ARTIFACTS_DIR; {fill}'}}]")
    runs = cli.home / "runs"
    folder = runs / cli.json("run", "w")["run_id"]

    def prune(status):
        program = [*UNPRIVILEGED, *RUNTALLY]
        return cli.spawn("prune", "--older-than", 0, "--json", program=program).finish(status).json

    runs.chmod(0o555)
    stuck = prune(status=1)
    assert stuck["problems"] == [f"cannot remove all of {folder}: Permission denied"]
    assert (stuck["pruned_runs"], list(folder.iterdir())) == (0, [])
    runs.chmod(0o700)
    assert prune(status=0)["pruned_runs"] == 1 and not folder.exists()
    assert (cli.project / "theirs").stat().st_mode & 0o777 == 0o555


def test_prune_removes_agent_sessions_but_one_that_the_next_run_needs(cli, tmp_path):
    cli.write(".runtally/config.yaml", f"env: {{CLAUDE_CONFIG_DIR: {tmp_path / 'claude'}}}")
    cli.workflow("w", "nodes: [{id: a, prompt: Hello, persist_session: true}]")
    _, newest = (cli.json("run", "w")["nodes"]["a"]["session_id"] for _ in range(2))

    def stored():
        return [file.stem for file in tmp_path.glob("claude/projects/*/*.jsonl")]

    assert len(stored()) == 2
    assert [cli.json("prune", "--older-than", 0)["pruned_runs"] for _ in range(2)] == [2, 0]
    assert stored() == [newest]
