import stat


def test_commands_share_a_new_home_at_an_awkward_path(cli, tmp_path):
    home = tmp_path / "état de run?x=1 100%" / ("long" * 30)
    temporary = tmp_path / ("t" * 120)
    temporary.mkdir()
    cli.env |= {"RUNTALLY_HOME": str(home), "TMPDIR": str(temporary)}
    cli.workflow("w", "mutates_checkout: false\nnodes: [{id: a, bash: 'true'}]")
    for process in [cli.spawn("run", "w") for _ in range(3)]:
        process.finish()
    assert [run["status"] for run in cli.json("runs")] == ["completed"] * 3
    for path in (home, home / "executor.db", home / "accounting.db"):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
