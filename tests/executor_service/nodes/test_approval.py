from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs, spend, tokens

project = projects.project


API = "provider: anthropic\nmodel: claude-sonnet-4-6\n"


async def test_a_gate_holds_later_nodes_and_usage_survives_the_pause(project):
    run = await project.run(f"""
        nodes:
          - id: plan
            bash: |
              {spend(40, 4)}; echo the plan
          - id: gate
            depends_on: [plan]
            approval: {{message: "Go on with $plan.output?", capture_response: true}}
          - {{id: beside, depends_on: [plan], bash: echo beside}}
          - {{id: unrelated, depends_on: [beside], bash: echo later}}
          - id: act
            depends_on: [gate]
            bash: |
              {spend(60, 6)}; echo $gate.output
    """)
    assert (run["status"], run["gate"]["message"]) == ("paused", "Go on with the plan?")
    assert set(outputs(run)) == {"plan", "beside"}
    assert tokens(run["metadata"]["usage"]) == (40, 4)

    run = await project.decide(run, "approve", "it's $(fine)")
    assert (run["status"], outputs(run)["act"]) == ("completed", "it's $(fine)")
    assert tokens(run["metadata"]["usage"]) == (100, 10)


async def test_approval_alone_gives_no_output_and_rejection_cancels(project):
    workflow = "nodes: [{id: gate, approval: {message: Go on}}]"
    approved = await project.decide(await project.run(workflow), "approve", "a comment")
    assert outputs(approved) == {"gate": ""}
    rejected = await project.decide(await project.run(workflow), "reject", "too risky")
    assert rejected["status"] == "cancelled"
    assert "too risky" in rejected["error"]


async def test_a_named_decision_steers_the_run(project):
    run = await project.run("""
        nodes:
          - id: gate
            approval: {message: Which, decisions: [{id: approve}, {id: try-again}]}
          - {id: ship, depends_on: [gate], when: "$gate.decision == 'approve'", bash: echo ship}
          - id: again
            depends_on: [gate]
            when: "$gate.decision == 'try-again'"
            bash: echo $gate.output.text
    """)
    assert run["gate"]["decisions"] == ["approve", "try-again"]
    run = await project.decide(run, "try-again", "é")
    assert outputs(run) == {"gate": '{"decision":"try-again","text":"é"}', "again": "é"}


REWORK = f"""{API}
nodes:
  - id: gate
    approval:
      message: Good?
      capture_response: true
      on_reject: {{prompt: "Fix: $REJECTION_REASON [[model tag=fix in=20 out=2]]", max_attempts: 3}}
"""


async def test_each_rejection_is_reworked_once(project, model_server):
    run = await project.run(REWORK)
    for reason in ("typos", "too long"):
        run = await project.decide(run, "reject", reason)
        assert run["status"] == "paused"
    run = await project.decide(run, "approve")
    assert outputs(run) == {"gate": "Approved"}
    first, second = project.sent("fix")
    assert "Fix: typos" in first
    assert "Fix: too long" in second
    assert tokens(run["usage"]) == model_server.billed() == (40, 4)
    assert {call["node"] for call in run["calls"]} == {"gate:on_reject"}


async def test_the_last_rejection_cancels_without_more_rework(project):
    run = await project.run(REWORK.replace("max_attempts: 3", "max_attempts: 2"))
    for reason in ("no", "still no"):
        run = await project.decide(run, "reject", reason)
    assert (run["status"], len(project.sent("fix"))) == ("cancelled", 1)


async def test_two_gates_of_one_layer_are_answered_in_turn(project):
    run = await project.run("""
        nodes:
          - {id: a, approval: {message: A, capture_response: true}}
          - {id: b, approval: {message: B, capture_response: true}}
    """)
    for _ in range(2):
        run = await project.decide(run, "approve", f"for {run['gate']['message']}")
    assert outputs(run) == {"a": "for A", "b": "for B"}
