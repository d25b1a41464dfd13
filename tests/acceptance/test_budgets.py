"""Budgets hold in mid-call, across resumes and children, and never block wrongly."""

from decimal import Decimal

from tests.support.runs import bash, figures, spend, states, stops, tally, times, write_workflow


def asks(node_id, directive, **keys):
    prompt = f"[[model tag={node_id} {directive}]]"
    return {"id": node_id, "prompt": prompt, "model": "claude-sonnet-4-6", **keys}


def test_a_real_claude_call_is_stopped_within_one_response(cli, model_server):
    # Each response costs $0.06, so the second passes the limit only with its last figure, and
    # the stop then has the whole delay of the third in which to arrive.
    write_workflow(cli, "w", asks("a", "in=5000 out=3000 tools=49 delay_ms=3000"))
    failed = cli.json("run", "w", "--max-cost", "0.10", status=1)
    assert stops(failed) == [("a", "stopped", "budget")] and "0.1" in failed["error"]
    assert Decimal("0.10") <= Decimal(failed["usage"]["cost_usd"]) <= Decimal("0.15")
    assert figures(failed["usage"])[:2] == model_server.reported()
    sent = len(model_server.requests())
    # The total is exact only if the stop came even before the third request.
    assert sent == 2 or not failed["usage"]["complete"]

    again = cli.json("resume", "last", status=1)
    assert len(model_server.requests()) == sent
    assert again["usage"] == failed["usage"]


def test_resume_raises_a_limit_and_gives_no_fresh_allowance(cli):
    chain = [bash(f"n{i}", tally("n"), spend(90, 10), depends_on=[f"n{i - 1}"]) for i in (1, 2, 3)]
    write_workflow(cli, "w", bash("n0", "true"), *chain, budget={"max_tokens": 100})
    assert figures(cli.json("run", "w", status=1)["usage"])[:2] == (90, 10)
    assert figures(cli.json("resume", "last", "--max-tokens", 200, status=1)["usage"])[0] == 180
    cli("resume", "last", "--max-tokens", 1000)


def test_a_cap_reached_in_a_child_ends_the_parent(cli):
    write_workflow(cli, "child", bash("work", spend(200_000, 0), "sleep 100"))
    write_workflow(cli, "parent", {"id": "sub", "workflow": "child"}, bash("other", "sleep 100"))
    failed = cli.json("run", "parent", "--max-cost", "0.50", status=1)
    assert "0.5" in failed["error"] and Decimal(failed["usage"]["cost_usd"]) == Decimal("0.6")


def test_reservations_bound_the_calls_in_flight(cli, model_server):
    calls = [asks(f"n{i}", "in=1000 out=0 delay_ms=300", maxBudgetUsd=0.30) for i in range(10)]
    write_workflow(cli, "w", *calls, provider="anthropic")
    cli("run", "w", "--max-cost", "1.00")
    starts = sorted(request["started_at"] for request in model_server.requests())
    assert len(starts) == 10
    assert all(later - earlier >= 0.3 for earlier, later in zip(starts, starts[3:], strict=False))


def test_reservations_are_given_back(cli):
    calls = [
        asks(f"n{i}", "in=30000 out=0", maxBudgetUsd=1, depends_on=[f"n{i - 1}"] * (i > 0))
        for i in range(20)
    ]
    write_workflow(cli, "w", *calls, provider="anthropic")
    assert Decimal(cli.json("run", "w", "--max-cost", 10)["usage"]["cost_usd"]) == Decimal("1.8")


def test_a_nodes_own_cap_stops_only_that_node(cli):
    greedy = asks("greedy", "in=100000 hang=1", maxBudgetUsd=0.25, provider="anthropic")
    after = bash("after", "true", depends_on=["greedy"], trigger_rule="all_done")
    write_workflow(cli, "w", greedy, after)
    failed = cli.json("run", "w", status=1)
    assert stops(failed) == [("greedy", "stopped", "budget")]
    assert states(failed)["after"] == "completed"


def test_a_dollar_budget_holds_back_an_unpriced_model(cli, model_server):
    write_workflow(cli, "w", asks("a", "") | {"model": "m-5-mini"}, provider="openai")
    failed = cli.json("run", "w", "--max-cost", 5, status=1)
    assert "m-5-mini" in failed["error"] and not model_server.requests()
    assert figures(failed["usage"]) == (0, 0, True)


def test_a_budget_holds_calls_back_while_accounting_is_down(cli):
    accounting, _ = cli.serve()
    accounting.kill()
    write_workflow(cli, "w", bash("a", tally("a")))
    run = cli.spawn("run", "w", "--max-cost", 5)
    run.wait_for("accounting")
    assert times(cli, "a") == 0
    accounting.start()
    run.finish()


def test_a_standing_budget_covers_every_run_with_its_label(cli):
    write_workflow(cli, "w", bash("a", tally("a"), spend(90, 10)))
    cli("run", "w", "--label", "team=web")
    cli("budget", "set", "team=web", "--period", "month", "--max-tokens", 100)
    assert "team=web" in cli.json("run", "w", "--label", "team=web", status=1)["error"]
    cli("run", "w", "--label", "team=data")
    assert times(cli, "a") == 2


def test_refusing_one_call_spares_those_in_flight(cli):
    slow = asks("slow", "in=100000 delay_ms=1000", maxBudgetUsd=0.8)
    write_workflow(cli, "w", slow, asks("huge", "", maxBudgetUsd=2), provider="anthropic")
    run = cli.json("run", "w", "--max-cost", 1, status=1)
    assert states(run) == {"slow": "completed", "huge": "failed"}


def test_a_model_that_reports_nothing_is_not_free(cli, model_server):
    loop = {"prompt": "[[model usage=none in=100000]]", "max_iterations": 6, "until": "NEVER"}
    write_workflow(cli, "w", {"id": "a", "loop": loop}, provider="openai", model="gpt-5.5")
    assert "reported no usage" in cli.json("run", "w", "--max-cost", "0.10", status=1)["error"]
    assert len(model_server.requests()) == 1


def test_a_wait_does_not_make_a_run_forget_a_model_that_reported_nothing(cli, model_server):
    wait = {"id": "wait", "wait": {"duration_ms": 1000}, "depends_on": ["first"]}
    second = asks("second", "") | {"depends_on": ["wait"]}
    write_workflow(cli, "w", asks("first", "usage=none"), wait, second, provider="anthropic")
    assert "reported no usage" in cli.json("run", "w", "--max-tokens", 100, status=1)["error"]
    assert len(model_server.requests()) == 1
    cli("resume", "last")


def test_a_fan_out_does_not_pass_over_children_that_a_budget_refused(cli):
    call = asks("a", "in=90000 out=0", maxBudgetUsd=0.3)
    write_workflow(cli, "child", call, provider="anthropic", mutates_checkout=False)
    each = {"id": "each", "workflow": "child", "fan_out": {"items": "[1, 2, 3, 4, 5, 6]"}}
    write_workflow(cli, "w", each)
    assert "budget" in cli.json("run", "w", "--max-cost", 1, status=1)["error"]
    done = cli.json("resume", "last", "--max-cost", 2)
    assert Decimal(done["usage"]["cost_usd"]) == Decimal("1.62")
