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
