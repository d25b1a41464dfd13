import pytest


@pytest.mark.installed_command
def test_only_a_login_that_a_workflow_needs_is_a_problem(cli, model_server):
    cli.workflow("w", "nodes: [{id: a, prompt: Go, provider: openai, model: gpt-5.5}]")
    cli.workflow("broken", "nodes: []")
    del cli.env["OPENAI_API_KEY"], cli.env["ANTHROPIC_API_KEY"]
    found = {finding["subject"]: finding for finding in cli.json("doctor", status=1)}
    states = {subject: finding["state"] for subject, finding in found.items()}
    expected = {"storage": "ok", "openai": "problem", "anthropic": "absent", "workflows": "problem"}
    assert expected.items() <= states.items()
    assert "OPENAI_API_KEY" in found["openai"]["detail"]
    assert not model_server.requests()


def test_a_workflow_from_search_path_that_does_not_load_is_no_problem(cli):
    (cli.project / "theirs/workflows").mkdir(parents=True)
    (cli.project / "theirs/workflows/broken.yaml").write_text("name: broken\nnodes: []")
    cli.workflow("w", "nodes: [{id: a, bash: 'true'}]")
    (cli.project / ".runtally/config.yaml").write_text("search_path: theirs")
    (found,) = (finding for finding in cli.json("doctor") if finding["subject"] == "workflows")
    assert (found["state"], "1 from search_path" in found["detail"]) == ("ok", True)
