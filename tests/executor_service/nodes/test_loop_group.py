from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import outputs, spend, tokens

project = projects.project


def counting(third):
    return f"""
        nodes:
          - id: count
            loop_group:
              max_iterations: 9
              until_bash: test $next.output = 4
              nodes:
                - id: next
                  bash: |
                    n=$LOOP_PREV.next.output; n=$((n + 1))
                    echo $n >> paid; {spend(10, 1)}; echo $n
                - id: check
                  depends_on: [next]
                  bash: |
                    if [ $next.output = 3 ] && mkdir once; then {third}; fi
                    echo checked $next.output
    """


async def test_a_failed_group_goes_on_in_the_iteration_that_it_reached(project):
    run = await project.run(counting("exit 1"))
    assert "iteration 3" in run["error"]
    run = await project.resume(run)
    assert outputs(run) == {"count": "checked 4"}
    assert project.lines("paid") == ["1", "2", "3", "4"]
    assert tokens(run["usage"]) == (40, 4)


def test_no_iteration_is_paid_for_again_after_a_crash(cli, wait_until):
    cli.workflow("main", counting("sleep 60"))
    process = cli.spawn("run", "main", "--no-worktree")
    wait_until((cli.project / "once").exists)
    process.kill()
    run = cli.json("resume", "last")
    assert outputs(run) == {"count": "checked 4"}
    assert (cli.project / "paid").read_text().split() == ["1", "2", "3", "4"]
    assert tokens(run["usage"]) == (40, 4)


async def test_groups_nest_and_read_outer_nodes_blocks_and_earlier_iterations(project):
    project.workflow("block", "nodes: [{id: grow, bash: echo $LOOP_PREV.grow.output$INPUTS.by}]")
    run = await project.run("""
        nodes:
          - {id: slow, bash: sleep 0.1; echo x}
          - {id: quick, bash: "true"}
          - id: outer
            depends_on: [quick]
            loop_group:
              max_iterations: 3
              until_bash: test $row.output = xx
              nodes:
                - {id: row, include: block, with: {by: $slow.output}}
                - id: inner
                  depends_on: [row]
                  loop_group:
                    max_iterations: 3
                    until_bash: test -n "$LOOP_PREV.cell.output"
                    nodes:
                      - id: cell
                        bash: echo "$LOOP_PREV.row.output>$row.output" | tee -a cells
    """)
    assert outputs(run)["outer"] == "x>xx"
    assert project.lines("cells") == [">x", ">x", "x>xx", "x>xx"]


async def test_a_gate_in_a_body_is_asked_in_each_iteration(project):
    run = await project.run("""
        nodes:
          - id: rounds
            loop_group:
              max_iterations: 3
              until: STOP
              nodes:
                - {id: work, bash: echo work >> log}
                - id: ask
                  depends_on: [work]
                  approval: {message: More, capture_response: true}
    """)
    for comment in ("more", "STOP"):
        run = await project.decide(run, "approve", comment)
    assert (outputs(run), project.lines("log")) == ({"rounds": "STOP"}, ["work", "work"])


async def test_a_last_question_is_not_the_output_and_its_answer_allows_another_iteration(project):
    run = await project.run("""
        nodes:
          - id: refine
            loop_group:
              max_iterations: 1
              until_bash: test $review.output.decision = approve
              nodes:
                - {id: due, wait: {until: 2020-01-05T22:00:00Z}}
                - {id: draft, depends_on: [due], bash: echo "draft $LOOP_PREV.review.output.text"}
                - {id: review, depends_on: [draft], wait: {attention: Good?, form: approval}}
    """)
    run = await project.decide(await project.decide(run, "reject", "shorter"), "approve")
    assert outputs(run)["refine"] == "draft shorter"


async def test_a_node_that_resumes_an_outer_session_keeps_a_branch_of_its_own(project):
    run = await project.run("""
        model: claude-sonnet-4-6
        nodes:
          - {id: build, prompt: "[[model tag=build say=apples]]"}
          - id: group
            depends_on: [build]
            loop_group:
              max_iterations: 2
              fresh_context: true
              until_bash: test -e once || ! touch once
              nodes:
                - {id: owner, context: {resume: build}, prompt: "[[model tag=owner]] quinces"}
    """)
    assert run["status"] == "completed"
    seen = [("apples" in text, text.count("quinces")) for text in project.sent("owner")]
    assert seen == [(True, 1), (True, 2)]
