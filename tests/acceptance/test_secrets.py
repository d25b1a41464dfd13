"""The values of secret variables are neither stored nor shown, yet later nodes get them."""

from tests.support.runs import bash, once, tally, times, write_workflow

KEY, TOKEN, PASSWORD = "sk-test-0123456789abcdef", "tok-from-the-config", "pw-from-a-dot-env"


def test_secrets_that_nodes_print_are_masked_everywhere(cli):
    cli.env["OPENAI_API_KEY"] = KEY
    cli.write(".runtally/config.yaml", f"env: {{DEPLOY_TOKEN: {TOKEN}}}")
    cli.write(".archon/.env", f"DB_PASSWORD={PASSWORD}\n")
    cli.write("steps.py", "import os\ndef fail(): raise OSError(os.environ['OPENAI_API_KEY'])\n")
    halves = 'printf %s "${OPENAI_API_KEY:0:12}"; sleep 0.2; echo between >&2; sleep 1.1'
    write_workflow(
        cli,
        "w",
        bash("env", "env"),
        bash("split", halves, 'echo "${OPENAI_API_KEY:12}"', "sleep 1.1"),
        bash("traced", "set -x", ': "$OPENAI_API_KEY" "$DEPLOY_TOKEN" "$DB_PASSWORD"', "exit 1"),
        {"id": "raised", "call": "steps:fail"},
    )
    run = cli("run", "w", status=1)
    logs = cli("logs", "last").stdout
    assert "+ : [hidden] [hidden] [hidden]" in logs and "OPENAI_API_KEY=[hidden]" in logs
    cli("report", "last", "--output", "report.html")
    texts = [run.stdout, run.stderr, logs, (cli.project / "report.html").read_text()]
    texts += [cli(command, "last", "--json").stdout for command in ("show", "events")]
    stored = [*cli.home.glob("accounting.db*"), *cli.home.glob("runs/*/attempts/*")]
    texts += [path.read_text(errors="replace") for path in stored]
    for secret in (KEY[:12], KEY[12:], TOKEN, PASSWORD):
        assert [number for number, text in enumerate(texts) if secret in text] == [], secret
    # The run keeps a copy of its config file, so that token is there.
    executor = b"".join(path.read_bytes() for path in cli.home.glob("executor.db*"))
    assert KEY.encode() not in executor and PASSWORD.encode() not in executor


def test_a_secret_that_is_passed_to_a_sub_run_reaches_it_and_is_not_stored(cli):
    cli.env["A_TOKEN"] = KEY
    use = bash("use", 'echo "$ARGUMENTS$INPUTS_V" >> got', "test -e go")
    write_workflow(cli, "child", use)
    write_workflow(
        cli,
        "w",
        bash("a", 'echo "$A_TOKEN"', output_type="note"),
        {"id": "message", "workflow": "child", "input": "$a.output", "depends_on": ["a"]},
        {"id": "input", "workflow": "child", "with": {"v": "$a.output"}, "depends_on": ["a"]},
    )
    cli("run", "w", status=1)
    cli.write("go", "")
    cli("resume", "last")
    assert (cli.project / "got").read_text().splitlines() == [KEY] * 4
    assert KEY not in cli("runs", "--all", "--json").stdout
    stored = [path for path in cli.home.rglob("*") if path.is_file()]
    assert [path.name for path in stored if KEY.encode() in path.read_bytes()] == []


def test_a_diff_masks_the_secrets_of_the_config_and_of_env_files(cli):
    cli.write(".runtally/config.yaml", f"env: {{DEPLOY_TOKEN: {TOKEN}}}")
    write_workflow(cli, "w", bash("a", 'echo "$DEPLOY_TOKEN $DB_PASSWORD" > dump'))
    cli.make_repository()
    cli.write(".archon/.env", f"DB_PASSWORD={PASSWORD}\n")
    cli("run", "w")
    assert "+[hidden] [hidden]\n" in cli("diff", "last").stdout


def test_a_later_node_gets_an_output_whole_also_after_a_resume(cli):
    write_workflow(
        cli,
        "w",
        bash("a", tally("a"), 'echo "Bearer $A_TOKEN"'),
        bash("b", "echo $a.output >> got", once("1", "exit 1"), once("2", "exit 1"))
        | {"depends_on": ["a"]},
    )
    cli("run", "w", status=1, env={"A_TOKEN": KEY})
    cli("resume", "last", status=1, env={"A_TOKEN": KEY})
    assert times(cli, "a") == 1
    cli("resume", "last", env={"A_TOKEN": TOKEN})
    got = (cli.project / "got").read_text().splitlines()
    assert got == [f"Bearer {KEY}", f"Bearer {KEY}", f"Bearer {TOKEN}"]
    assert TOKEN not in cli("show", "last", "--json").stdout


def test_an_answer_from_a_terminal_without_the_secret_runs_nothing_again(cli):
    write_workflow(
        cli,
        "w",
        bash("a", tally("a"), 'echo "Bearer $A_TOKEN"'),
        {"id": "gate", "approval": {"message": "Go on?"}, "depends_on": ["a"]},
    )
    cli("run", "w", status=3, env={"A_TOKEN": KEY})

    paused = cli.json("approve", "last", status=3)

    assert paused["pause"]["reason"] == "uncertain" and "secret variable" in paused["error"]
    assert cli.json("resume", "last", status=3, env={"A_TOKEN": KEY})["gate"]["node"] == "gate"
    assert times(cli, "a") == 1
