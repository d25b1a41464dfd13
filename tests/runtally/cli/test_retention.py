from pathlib import Path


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
