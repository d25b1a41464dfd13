"""Notices reach real receivers, once for each piece of news, whatever dies on the way."""

import json
import shlex
import signal

import pytest
from standardwebhooks import Webhook

from tests.support.receivers import Hook, Mailbox
from tests.support.runs import bash, spend, write_workflow
from tests.support.waiting import wait_until

KEY = "whsec_" + "a2V5" * 8
# The command exits only when each notice has been tried.
PATIENT = {"RUNTALLY_NOTIFY_WAIT": "60"}


@pytest.fixture
def hook():
    with Hook() as receiver:
        yield receiver


def notify(cli, *targets):
    cli.write(".runtally/config.yaml", json.dumps({"notify": targets}))


def events(hook):
    return [notice["event"] for notice in hook.received]


def test_a_question_reaches_each_kind_of_target_and_its_command_answers_it(cli, hook):
    cli.env |= PATIENT | {"HOOK": hook.url, "KEY": KEY, "MY_TOKEN": "a-secret-of-the-run"}
    hostile = "<b>$(touch pwned)</b> @everyone é"
    plan = bash("plan", spend(1000, 100), f"echo {shlex.quote(hostile)} $MY_TOKEN $HOOK")
    ask = {"id": "ask", "depends_on": ["plan"], "approval": {"message": "Go on?"}}
    write_workflow(cli, "w", plan, ask)
    cli.home.mkdir(parents=True, exist_ok=True)
    (cli.home / "config.yaml").write_text("notify:\n  - command: cat >> got\n    on: [completed]\n")
    with Mailbox() as mailbox:
        notify(cli, {"url": "$HOOK", "secret": "${KEY}"}, {"url": mailbox.url, "on": ["paused"]})
        run = cli.json("run", "w", status=3)
    (mail,), ((headers, body),) = mailbox.received, hook.requests

    asked = Webhook(KEY).verify(body, headers)
    assert (asked["event"], asked["run_id"]) == ("paused", run["run_id"])
    assert headers["webhook-id"] == asked["id"]
    assert (asked["cost_usd"], asked["cost_complete"]) == (run["usage"]["cost_usd"], True)
    assert asked["gate"]["message"] == "Go on?"
    assert asked["gate"]["reply"] == f"{hostile} [hidden] [hidden]"
    approve = f"runtally approve {run['run_id']} --gate {run['gate']['id']}"
    assert asked["commands"][0] == approve
    text = mail.get_body(["plain"]).get_content()
    assert mail["subject"] == asked["title"]
    assert approve in text and "Go on?" in text and "<b>$(touch pwned)</b>" in text
    assert "@everyone" not in text

    cli("resume", "last", status=3)
    cli(*shlex.split(approve)[1:])
    assert events(hook) == ["paused", "completed"]
    assert json.loads((cli.project / "got").read_text()) == hook.received[1]
    assert not (cli.project / "pwned").exists()
    assert KEY.encode() not in (cli.home / "executor.db").read_bytes()


def test_a_target_that_hangs_or_is_down_holds_up_nothing_and_gets_the_same_id_later(cli, hook):
    write_workflow(cli, "w", bash("a", "echo broken >&2; exit 1"))
    notify(cli, {"url": hook.url}, {"command": "cat > got"})
    hook.status = 302
    hook.may_answer.clear()
    run = cli.json("run", "w", status=1)
    wait_until(lambda: hook.requests and (cli.project / "got").exists())
    assert len(hook.requests) == 1
    hook.status = 200
    hook.may_answer.set()

    (failed,) = hook.wait_for(1)
    assert "broken" in failed["error"] and failed["commands"] == [
        f"runtally resume {run['run_id']}"
    ]
    own_key = Webhook((cli.home / "webhook-secret").read_text())
    assert [own_key.verify(body, headers) for headers, body in hook.requests] == [failed, failed]
    log = (cli.home / "notices.log").read_text()
    assert "HTTP status 302" in log and "a-path-that" not in log


@pytest.mark.parametrize(("point", "news"), [("before", "paused"), ("after", "completed")])
def test_after_a_crash_the_next_command_sends_what_is_true(cli, hook, point, news):
    write_workflow(cli, "w", bash("a", "true"))
    notify(cli, {"url": "$HOOK"})
    cli.env["HOOK"] = hook.url
    crash = {"RUNTALLY_CRASH_AT": f"executor.end.{point}_commit"}
    cli("run", "w", env=crash, status=-signal.SIGKILL)
    if point == "after":
        cli("runs", env=PATIENT | {"HOOK": f"{hook.url}/of-another-project"})
        assert not hook.requests
    assert cli.json("show", "last", env=PATIENT, status=None)["status"] == news
    assert events(hook) == [news]


def test_replicas_announce_each_mark_of_a_budget_once_and_take_over_notices(
    cli, hook, postgres_url
):
    accounting, first = cli.serve(db=postgres_url)
    arguments = ("--accounting", accounting.address, "--db", postgres_url)
    second = cli.server("executor", *arguments).start()
    write_workflow(cli, "child", bash("a", spend(85, 0)))
    write_workflow(cli, "w", {"id": "sub", "workflow": "child"})
    notify(cli, {"url": hook.url})
    cli("budget", "set", "team=a", "--per", "month", "--max-tokens", 100)
    hook.status = 503
    cli("run", "w", "--label", "team=a")
    first.process.wait_for("notice_not_sent")
    wait_until(lambda: first.process.stderr.count("notice_not_sent") >= 2)
    hook.status = 200
    first.stop()
    hook.wait_for(2)
    cli("run", "w", "--label", "team=a", env={"RUNTALLY_EXECUTOR": second.address}, status=None)

    notices = hook.wait_for(4)
    assert [one["budget"]["percent"] for one in notices if one["budget"]] == [80, 100]
    assert len({one["id"] for one in notices}) == 4
    assert {one["workflow"] for one in notices} == {"w"}


def test_doctor_checks_the_form_of_targets_and_shows_no_secret(cli, hook):
    write_workflow(cli, "w", bash("a", "true"))
    sound = [{"url": hook.url}, {"url": "json://127.0.0.1/a-token"}, {"command": "true"}]
    broken = [{"url": "$UNSET"}, {"url": "slak://a-token"}, {"url": "https://:x/a-token"}]
    notify(cli, *sound, *broken, {"url": f"{hook.url}2", "secret": "a-token"})
    done = cli("doctor", "--json", status=1)
    found = [one for one in done.json if one["subject"].startswith("notify")]
    assert [one["state"] for one in found] == ["ok"] * 3 + ["problem"] * 4
    assert found[3]["detail"] == "$UNSET is not set"
    assert "a-token" not in done.stdout and not hook.requests
