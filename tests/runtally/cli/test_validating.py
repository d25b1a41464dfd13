def test_validate_reports_each_workflow_with_file_and_line(cli):
    assert "runtally init" in cli("validate", status=2).stderr
    cli.workflow("good", "description: Says yes.\nnodes: [{id: a, bash: 'true', colour: 5}]")
    cli.workflow("bad", "nodes:\n- {id: a, bash: 'true', depends_on: [ghost]}")
    printed = cli("validate", status=2).stdout
    assert "bad.yaml:3" in printed
    assert "good: valid" in printed
    (good,) = cli.json("validate", "good")
    assert "colour" in good["warnings"][0]
    cli("validate", "good", "--strict", status=2)
    assert "good  Says yes." in cli("workflows").stdout


def test_schema_is_json(cli):
    assert "Node" in cli("schema").json["$defs"]
