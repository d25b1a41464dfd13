import subprocess
import sys
from decimal import Decimal
from textwrap import dedent

import pytest

from executor_service.graph.model import Budget, Retry
from executor_service.workflows.loader import load_workflow
from service_kit.errors import InvalidArgument

A = "{id: a, bash: x}"
OTHERS = {
    ".runtally/workflows/block.yaml": "name: block\nnodes: [{id: n, prompt: $INPUTS.x}]",
    ".runtally/workflows/circle.yaml": "name: circle\nnodes: [{id: n, include: circle}]",
    ".runtally/workflows/foreign.yaml": "name: foreign\nprovider: pi\nnodes: [{id: n, prompt: x}]",
    "picky.yaml": "name: picky\nnodes: [{id: n, bash: x, when: $INPUTS.x == 1}]",
    "optional.yaml": "name: optional\ninputs: {x: {}}\nnodes: [{id: n, bash: $INPUTS.x}]",
    "typed.yaml": f"name: typed\ninputs: {{x: {{required: true}}}}\nnodes: [{A}]",
    ".runtally/commands/shared.md": "$late.output $elsewhere.output $a.output",
}


def load(text, others=OTHERS, **override):
    return load_workflow({**others, "w.yaml": f"name: w\n{dedent(text)}"}, "w.yaml", **override)


def errors(text, others=OTHERS):
    with pytest.raises(InvalidArgument) as raised:
        load(text, others)
    return str(raised.value).splitlines()


def test_errors_come_together_and_name_file_line_and_node():
    assert errors("""\
        nodes:
          - id: a
            bash: true
          - id: b
            prompt: x
            retry:
              max_attempts: 9
          - id: c
            bash: x
            trigger_rule: any
    """) == [
        "w.yaml:4: node `a`: `bash` must be text; put it in quotes",
        "w.yaml:8: node `b`: `retry.max_attempts` must be a whole number <= 5",
        "w.yaml:11: node `c`: `trigger_rule` cannot be 'any'; "
        "use all_success, one_success, all_done, none_failed_min_one_success",
    ]


def test_a_name_that_postgres_cannot_store_is_refused():
    with pytest.raises(InvalidArgument, match="`name` cannot hold a NUL"):
        load_workflow({"w.yaml": f'name: "a\\0b"\nnodes: [{A}]'}, "w.yaml")


def group(body, keys="until: X"):
    return f"{{id: g, loop_group: {{max_iterations: 2, {keys}, nodes: [{body}]}}}}"


@pytest.mark.parametrize(
    ("nodes", "complaint"),
    [
        ("", "`nodes` must not be empty"),
        ("just text", "must be a mapping"),
        ("{bash: x}", "`id` is missing"),
        ("{id: a, bassh: x}", "no kind (found `bassh`)"),
        ("{id: a, bash: x, prompt: y}", "more than one kind"),
        ("{id: a, wait: {}}", "`wait` needs exactly one of"),
        ("{id: a, prompt: ' '}", "must not be blank"),
        (f"{A}, {A}", "same id"),
        ("{id: INPUTS, bash: x}", "reserved"),
        ("{id: 'a:gate', bash: x}", "reserved"),
        ("{id: a, bash: 'x $b.output'}", "$b.output names no node"),
        ("{id: a, bash: x, when: }", "`when` is empty"),
        ("{id: a, bash: x, fan_out: {items: x}}", "belongs on a `workflow` node"),
        ("{id: a, bash: x, when: $INPUTS.x == $INPUTS.y}", "does not parse"),
        (
            f"{A}, {{id: i, include: picky, depends_on: [a], when: $a.x == 1 || $a.x == 2}}",
            "neither may use `||`",
        ),
        ("{id: i, include: optional}", "the block uses $INPUTS.x"),
        ("{id: a, bash: x, depends_on: b}", "must be a list, not text"),
        ("{id: plan, bash: x}, {id: b, bash: x, depends_on: [plna]}", "did you mean `plan`?"),
        ("{id: a, bash: x, depends_on: [b]}, {id: b, bash: x, depends_on: [a]}", "a -> b -> a"),
        ("{id: a, prompt: $b.output}", "$b.output names no node"),
        (f"{A}, {{id: b, prompt: $a.output}}", "add `a` to `depends_on`"),
        ("{id: a, prompt: $LOOP_PREV.a.output}", "no node of an enclosing group"),
        (f"{A}, {{id: b, bash: x, depends_on: [a], when: $a.output = 1}}", "does not parse"),
        (
            "{id: a, prompt: x}, {id: b, bash: x, depends_on: [a], when: $a.output == 1}",
            "free text",
        ),
        (
            f"{A}, {{id: b, bash: x}}, "
            "{id: c, depends_on: [b], command: shared, with: {x: $a.output}}",
            "must depend on `a`",
        ),
        ("{id: a, bash: x, superseded_by: [a]}", "no other node beside it"),
        (
            "{id: a, bash: x, superseded_by: [c]}, {id: b, bash: x, depends_on: [a]}, "
            "{id: c, bash: x, depends_on: [b]}",
            "can never supersede",
        ),
        ("{id: a, command: ../secret}", "without a folder"),
        ("{id: a, prompt: x, mcp: ../mcp.json}", "stays inside the project"),
        ("{id: a, prompt: x, provider: copilot}", "provider copilot is not supported"),
        ("{id: a, prompt: x, provider: cluade}", "did you mean `claude`?"),
        ("{id: a, prompt: x, provider: openai}", "no default model"),
        ("{id: a, prompt: x, model: '@none'}", "no model alias"),
        ("{id: a, prompt: x, provider: codex, allowed_tools: []}", "cannot enforce"),
        ("{id: a, prompt: x, hooks: {Always: []}}", "not a hook event"),
        ("{id: a, prompt: x, agents: {A_b: {description: d, prompt: p}}}", "kebab-case"),
        ("{id: a, prompt: x, output_format: {type: thing}}", "not a valid JSON Schema"),
        (
            f"{A}, {{id: b, depends_on: [a], prompt: x, context: {{resume: a}}}}",
            "no claude session",
        ),
        ("{id: a, loop: {prompt: x, until: X}}", "`loop` needs `max_iterations`"),
        ("{id: a, loop: {prompt: x, max_iterations: 2}}", "needs `until`"),
        ("{id: a, loop: {until: X, max_iterations: 2}}", "either `prompt` or `command`"),
        ("{id: a, loop: {prompt: x, until_field: f, max_iterations: 2}}", "required boolean"),
        ("{id: a, workflow: typed, retry: {max_attempts: 1}}", "`retry` is refused"),
        ("{id: a, workflow: typed, input: x, with: {}}", "not both"),
        ("{id: a, workflow: typed, fan_out: {items: x, join: first_success}}", "cannot be"),
        ("{id: a, workflow: foreign}", "provider pi is not supported"),
        ("{id: a, approval: {message: m, decisions: [{id: other}]}}", "must be `approve`"),
        (group(A, "until: X, interactive: true"), "needs a `gate_message`"),
        (group("{id: s, workflow: typed}"), "cannot hold"),
        (f"{A}, {group(A)}", "outside the group has the same id"),
        (f"{A}, " + group("{id: b, bash: x, depends_on: [a]}"), "outside the group's body"),
        (group(A) + ", {id: b, depends_on: [g], prompt: $a.output}", "names no node"),
        ("{id: i, include: nowhere}", "no workflow `nowhere`"),
        ("{id: i, include: circle}", "includes form a cycle"),
        ("{id: i, include: block}", "the block uses $INPUTS.x"),
        ("{id: i, include: typed, with: {x: 1, y: 2}}", "has no input `y`"),
        ("{id: i, include: block, with: {x: 1, X: 2}}", "would both be $INPUTS_X"),
        ("{id: i, include: block, with: {x: 1}}, {id: i__n, bash: x}", "has the id `i__n` too"),
    ],
)
def test_a_faulty_node_is_refused(nodes, complaint):
    lines = errors(f"nodes: [{nodes}]")
    assert any(complaint in line and ".yaml:2: " in line for line in lines), lines


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ("container: {enabled: true}", "`container` is not supported"),
        ("provider: nobody", "no provider `nobody`"),
        ("returns: b", "unknown node `b`"),
        ("outcome_field: ok\nreturns: a", "required boolean"),
        ("sandbox: strict", "must be a mapping"),
        ("budget: {max_cost_usd: -1}", "must be a number > 0"),
    ],
)
def test_a_faulty_top_level_key_is_refused(keys, complaint):
    (line,) = errors(f"{keys}\nnodes: [{A}]")
    assert line.startswith("w.yaml:2: ")
    assert complaint in line


def test_stray_keys_warn_with_a_suggestion():
    assert load("""\
        systemPrompt: x
        nodes:
          - id: a
            bash: x
            descripton: x
            tags: []
            agent: x
          - {id: b, prompt: x, provider: codex, skills: [s]}
    """).warnings == (
        "w.yaml:2: `systemPrompt` is ignored on a whole workflow; "
        "it belongs on approval, command, loop, prompt nodes",
        "w.yaml:6: node `a`: unknown key `descripton` is ignored; did you mean `description`?",
        "w.yaml:7: node `a`: `tags` is ignored on a bash node; it belongs on the workflow",
        "w.yaml:8: node `a`: unknown key `agent` is ignored",
        "w.yaml:9: node `b`: `skills` is ignored, since provider codex does not have it",
    )


def test_what_archon_forgives_loads_with_a_warning():
    workflow = load("""\
        tags: one
        effort: huge
        inputs: {short: text, kept: {default: 2}}
        nodes:
          - id: a
            bash: x
            bash: echo $INPUTS.kept
    """)
    assert workflow.bind_inputs({}) == {"kept": 2}
    assert workflow.warnings == (
        "w.yaml:2: `tags` must be a list, not text; it is ignored",
        "w.yaml:3: `effort` cannot be 'huge'; use minimal, low, medium, high, xhigh, max, "
        "ultra, persistent; "
        "it is ignored",
        "w.yaml:4: input `short` is ignored: must be a mapping, not text",
        "w.yaml:6: node `a`: $INPUTS.kept is not replaced in a shell or script; "
        "read the environment variable INPUTS_KEPT",
        "w.yaml:8: `bash` is given twice; this one counts",
    )


def test_the_graph_carries_what_the_engine_needs():
    workflow = load("""
        on_uncertain: rerun
        max_parallel: 3
        budget: {max_cost_usd: 0.1, max_tokens: 500}
        nodes:
          - {id: late, depends_on: [c], cancel: x, on_uncertain: pause}
          - {id: a, bash: x}
          - {id: b, bash: x}
          - id: c
            depends_on: [b]
            command: shared
            superseded_by: [{node: a, when: $a.output == 1}]
            maxBudgetUsd: 0.3
            timeout: 900
    """)
    assert (workflow.budget, workflow.max_parallel) == (Budget(Decimal("0.1"), 500), 3)
    assert (workflow.result_nodes, workflow.providers) == (("late", "a"), {"claude"})
    late, _, _, c = workflow.graph.nodes.values()
    assert (late.layer, late.barrier, late.rerun_uncertain) == (2, True, False)
    assert (c.reads, c.superseded_by[0].check, c.rerun_uncertain) == (("a",), "a", True)
    work = c.action
    assert (work.retry, work.timeout_ms, work.max_cost_usd) == (
        Retry(2, waits_out_outages=True),
        900,
        Decimal("0.3"),
    )
    assert ["names no earlier node" in line for line in workflow.warnings] == [True, True]


def test_inputs_are_checked_and_get_their_defaults():
    bind = load(f"inputs: {{name: {{required: true}}, n: {{default: [1]}}, o: }}\nnodes: [{A}]")
    assert bind.bind_inputs({"name": "x"}) == {"name": "x", "n": [1]}
    with pytest.raises(InvalidArgument, match=r"did you mean `name`\?\n.* needs the input `name`"):
        bind.bind_inputs({"nam": "x"})
    assert load(f"nodes: [{A}]").bind_inputs({"any": 1}) == {"any": 1}


FILES = {
    ".runtally/commands/c.md": "one",
    ".runtally/scripts/s.py": "import helper",
    ".runtally/scripts/helper.py": "",
    ".runtally/workflows/kid.yaml": "name: kid\nnodes: [{id: k, workflow: grandkid}]",
    ".runtally/workflows/grandkid.yaml": "name: grandkid\nnodes: [{id: k, command: deep}]",
    ".runtally/commands/deep.md": "one",
    ".runtally/config.yaml": "assistants:\n  claude:\n    model: m",
}


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("commands/c.md", {"c", "g"}),
        ("scripts/helper.py", {"s"}),
        ("commands/deep.md", {"w"}),
        ("config.yaml", {"c", "g", "w"}),
    ],
)
def test_a_digest_changes_with_the_files_that_the_node_uses(edited, changed):
    text = f"""
        nodes:
          - {A}
          - {{id: c, command: c}}
          - {{id: s, script: s, runtime: uv}}
          - {{id: w, workflow: kid}}
          - {group("{id: inner, command: c}")}
    """
    path = f".runtally/{edited}"
    before = load(text, FILES).graph.nodes
    after = load(text, FILES | {path: FILES[path] + "2"}).graph.nodes
    assert {name for name in before if before[name].digest != after[name].digest} == changed


def test_a_file_as_people_save_it_loads_like_a_clean_one():
    clean = "name: é\nnodes:\n  - id: a\n    bash: |\n      echo 1\n      echo 2\n"
    saved = "\ufeff" + clean.replace("\n", "\r\n") + "\r\n"
    one, other = (load_workflow({"any/where.txt": text}, "") for text in (clean, saved))
    assert (one.name, one.graph.nodes["a"].digest) == (other.name, other.graph.nodes["a"].digest)


@pytest.mark.parametrize("path", ["/etc/x", "../x", "a/../../x", "a//x", "a\\x", ""])
def test_a_path_that_could_escape_is_refused(path):
    with pytest.raises(InvalidArgument, match="path"):
        load(f"nodes: [{A}]", {path: ""})


def test_includes_are_limited_in_depth():
    files = {f"{n}.yaml": f"name: b{n}\nnodes: [{{id: i, include: b{n + 1}}}]" for n in range(3)}
    files["3.yaml"] = f"name: b3\nnodes: [{A}]"
    assert list(load("nodes: [{id: i, include: b1}]", files).graph.nodes) == ["i__i__i__a"]
    assert "more than 3 levels" in errors("nodes: [{id: i, include: b0}]", files)[0]


UNDER_A_MEMORY_CAP = r"""
import resource
from executor_service.workflows.loader import load_workflow
from service_kit.errors import InvalidArgument

resource.setrlimit(resource.RLIMIT_DATA, (300 << 20, 300 << 20))

def nodes(name, count, keys):
    return f"name: {name}\nnodes:\n" + "".join(
        f"- {{id: n{n}, {keys(n)}}}\n" for n in range(count)
    )

def far(n):
    needs = f", depends_on: [n{n - 1}], with: {{x: $n{n // 2}.output}}" if n else ""
    return "command: c" + needs

for files in (
    {"w": nodes("w", 10_000, far), ".runtally/commands/c.md": "x"},
    {"w": "#" * (4 << 20) + "\n"},
    {"w": nodes("w", 20_001, lambda _: "bash: x")},
    {
        "w": nodes("w", 1000, lambda _: "include: a"),
        "a.yaml": nodes("a", 1000, lambda _: "include: b"),
        "b.yaml": nodes("b", 1000, lambda _: "bash: x"),
    },
    {
        "w": "name: w\nnodes: [{id: a, include: b}, {id: b, include: b, depends_on: [a]}]",
        "b.yaml": nodes("b", 9000, lambda _: "bash: x"),
    },
    {
        "w": nodes("w", 1000, lambda _: "include: b"),
        "b.yaml": nodes("b", 1, lambda _: "prompt: $ARGUMENTS " + "x" * 3_000_000),
    },
    {"w": nodes("w", 5000, lambda n: f"bash: x, depends_on: [m{n}]")},
):
    try:
        print(len(load_workflow(files, "w").graph.nodes))
    except InvalidArgument as error:
        print(str(error).splitlines()[-1])
"""


def test_large_workflows_load_and_larger_ones_are_refused_under_a_memory_cap():
    command = [sys.executable, "-c", UNDER_A_MEMORY_CAP]
    assert subprocess.check_output(command, text=True).splitlines() == [
        "10000",
        "w is larger than 4 MiB",
        "w:2: a workflow may have at most 20,000 nodes",
        "w: with its includes and groups it has over 20,000 nodes",
        "w: with its includes and groups it has over 500,000 dependencies",
        "w: with its includes and groups it has over 64 MiB of text",
        "and 4,985 more",
    ]


def test_a_name_beats_a_file_name_and_a_broken_file_is_no_rival():
    files = {
        ".archon/workflows/ship.yaml": f"name: other\nnodes: [{A}]",
        ".archon/workflows/one.yaml": f"name: my-ship\nnodes: [{A}]",
        ".archon/workflows/two.yaml": "name: old-ship\nsteps: []",
    }
    assert load_workflow(files, "ship").name == "my-ship"


def test_a_description_left_empty_does_not_refuse_the_workflow():
    assert load("description:\nnodes: [{id: a, bash: x}]").description == ""


@pytest.mark.parametrize(
    ("edited", "changed"),
    [
        ("named", {"names", "function", "computes"}),
        ("unnamed", {"names", "function", "computes", "program"}),
    ],
)
def test_a_changed_default_changes_every_node_that_may_read_it(edited, changed):
    def digests(default):
        defaults = {
            "named": {"default": 1},
            "unnamed": {"default": 1},
            edited: {"default": default},
        }
        nodes = load(f"""
            inputs: {defaults}
            nodes:
              - {{id: names, bash: echo $INPUTS_NAMED}}
              - {{id: function, call: "steps:f"}}
              - {{id: computes, runtime: uv, script: 'print(os.environ["INPUTS_" + name])'}}
              - {{id: program, bash: python tool.py}}
              - {{id: model, prompt: x}}
        """).graph.nodes
        return {name: node.digest for name, node in nodes.items()}

    before, after = digests(1), digests(2)
    assert {name for name in before if before[name] != after[name]} == changed
