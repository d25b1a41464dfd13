import pytest


@pytest.mark.parametrize("provider", ["claude", "codex"])
def test_the_starter_runs_and_its_total_is_the_bill(cli, model_server, provider):
    cli.write("Makefile", "test:\n\ttrue\n")
    assert "`make test`" in cli("init", "--provider", provider).stdout
    cli("validate", "--strict")
    cli.make_repository()
    run = cli.json("run", "change", "Add a flag [[model in=100 out=20 say=Fine]]")
    assert {node["state"] for node in run["nodes"].values()} == {"completed"}
    assert run["nodes"][run["result_node"]]["output"] == "Fine"
    usage = run["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == model_server.billed() == (300, 60)
    assert usage["cost_complete"]


def test_a_failed_test_supersedes_the_starters_review(cli):
    cli("init", "--test", "echo '{a: b} # c'\nexit 1")
    run = cli.json("run", "change", "Add a flag", status=1)
    assert (run["nodes"]["test"]["state"], run["nodes"]["review"]["state"]) == (
        "failed",
        "superseded",
    )


def test_the_starter_spends_nothing_without_a_message(cli, model_server):
    cli("init")
    assert "say what to change" in cli.json("run", "change", status=1)["error"]
    assert model_server.requests() == []


def test_init_overwrites_nothing(cli):
    mine = cli.workflow("change", "# mine")
    cli("init", status=2)
    assert "# mine" in mine.read_text()


@pytest.mark.parametrize(
    ("typed", "offered"), [("runtally resu", "resume"), ("runtally run dep", "deploy")]
)
def test_bash_completes_commands_and_workflows(cli, typed, offered):
    cli.workflow("deploy", "nodes: [{id: a, bash: 'true'}]")
    script = f"""
        eval "$(runtally completion bash)"
        COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}
        _runtally_completion runtally; echo "${{COMPREPLY[@]}}"
    """
    assert cli.spawn("-c", script, program=["bash"]).finish().stdout == f"{offered}\n"
