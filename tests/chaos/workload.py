"""The workflows of a chaos run. Their nodes keep a record of their own, in $NODE_RECORD.

A line is `WHAT RUN NODE ITERATION TIME INPUT OUTPUT`. WHAT is `began`, `spent` (written before the
usage is reported) or `filed` (after it is in the usage file). Model calls are in the server's bill.
"""

import json

from tests.chaos.cluster import chain, source
from tests.chaos.functions import MODEL
from tests.support.runs import bash

PLANNED_FAILURE = "a planned failure"
# These may begin again although nobody resumed their run.
RETRIED_NODE = "flaky"
RERUN_WORKFLOW = "rerun"
# An agent's job, whose interruptions must each cost at most one response.
CONTINUED_NODE, CONTINUED_RESPONSES = "job", 5
# The node `after` begins at least this long after the node `before`.
WAIT_SECONDS = 1.5


def script(name, seconds, *more, ledger_id=None, iteration="-", **keys):
    def note(what, tokens="0 0"):
        key = f"$WORKFLOW_ID {ledger_id or name} {iteration}"
        return f'echo "{what} {key} $(date +%s.%N) {tokens}" >> "$NODE_RECORD"'

    line = f'{{"model": "{MODEL}", "input_tokens": %d, "output_tokens": %d}}\\n'
    spend = [
        "i=$((RANDOM % 900 + 100)) o=$((RANDOM % 99 + 1))",
        note("spent", "$i $o"),
        f"printf '{line}' $i $o >> \"$RUNTALLY_USAGE_FILE\"",
        note("filed", "$i $o"),
    ]
    return bash(name, note("began"), *spend, f"sleep {seconds}", *spend, *more, **keys)


def function(name, seconds, target="on_the_loop"):
    given = {"node": name, "seconds": seconds}
    return {"id": name, "call": f"tests.chaos.functions:{target}", "with": given}


def model_call(name, provider, directive=""):
    prompt = f"[[model tag=$WORKFLOW_ID/{name} in=410 out=37 delay_ms=150 {directive}]]"
    return {"id": name, "prompt": prompt, "provider": provider, "model": MODEL}


def _fails_once(name, message, **keys):
    marker = f'"$ARTIFACTS_DIR/{name}"'
    failure = f"[ -e {marker} ] || {{ touch {marker}; echo '{message}' >&2; exit 1; }}"
    return script(name, 0.05, failure, **keys)


def _loop():
    counting = {"ledger_id": "loop.step", "iteration": "$((${#before} + 1))"}
    step = script("step", 0.1, 'echo "${before}x"', **counting)
    step["bash"] = "before=$LOOP_PREV.step.output\n" + step["bash"]
    group = {"max_iterations": 3, "until_bash": "[ $step.output = xxx ]", "nodes": [step]}
    return {"id": "loop", "loop_group": group}


_CHILD = source("child", *chain(function("a", 0.1), script("b", 0.1)), mutates_checkout=False)
_SUB_RUN = {"id": "sub", "workflow": "child"}
_FAN_OUT = _SUB_RUN | {"fan_out": {"items": "$list.output", "as": "item", "max_parallel": 2}}
_GATE = {"id": "gate", "approval": {"message": "Go on?"}}
_FLAKY = _fails_once(RETRIED_NODE, "rate limit", retry={"max_attempts": 2, "delay_ms": 1000})
_JOIN = function("join", 0) | {"depends_on": ["left", "right"]}

SCRIPTS = source("scripts", *chain(script("a", 0.1), script("b", 0.2), function("c", 0)))
_FUNCTIONS = source("functions", *chain(*(function(f"n{n}", 0.03 * (n % 2)) for n in range(12))))
_DIAMOND = source("diamond", function("left", 0.3, "on_a_thread"), script("right", 0.2), _JOIN)
_PLAIN_APIS = source("apis", *chain(model_call("a", "anthropic"), model_call("b", "openai")))
_RERUN = source(
    RERUN_WORKFLOW,
    *chain(function("a", 0.2), script("b", 0.3), model_call("c", "anthropic")),
    on_uncertain="rerun",
)
_PARENT = source("parent", *chain(function("a", 0), _SUB_RUN, function("b", 0.1)), uses=[_CHILD])
_FAN = source("fan", *chain(script("list", 0, "echo '[1, 2, 3]'"), _FAN_OUT), uses=[_CHILD])
AGENT = source("agent", *chain(model_call("a", "claude", "tools=1"), function("b", 0)))
_WAIT = {"id": "wait", "wait": {"duration_ms": int(WAIT_SECONDS * 1000)}}
_WAITS = source("waits", *chain(function("before", 0), _WAIT, function("after", 0)))
_LIMITED = source("limited", *chain(model_call("a", "openai", "limit_s=2"), function("b", 0)))


def _job(provider, directive=""):
    job = model_call(CONTINUED_NODE, provider, f"tools={CONTINUED_RESPONSES - 1} {directive}")
    # The checks know one model's price, and Codex takes that model only through an alias.
    files = source(RERUN_WORKFLOW, job | {"model": "@served"}, on_uncertain="rerun")
    alias = {"@served": {"provider": provider, "model": MODEL}}
    files.files[".runtally/config.yaml"] = json.dumps({"aliases": alias})
    return files


_WEIGHTED = [
    (20, _FUNCTIONS),
    (12, SCRIPTS),
    (10, _DIAMOND),
    (12, _PLAIN_APIS),
    (12, _RERUN),
    (10, _PARENT),
    (4, _FAN),
    (6, source("loop", _loop())),
    (5, source("retry", *chain(_FLAKY, function("b", 0)))),
    (5, source("fails", *chain(function("a", 0.1), _fails_once("b", PLANNED_FAILURE)))),
    (3, source("gated", *chain(function("a", 0.1), _GATE, function("b", 0.1)))),
    (4, _WAITS),
    (4, _LIMITED),
    (1, AGENT),
    (1, _job("claude")),
    (1, _job("codex", "limit_s=2 fail_at=3")),
]


def workflows(chance):
    """Without end. Each kind comes once before any is repeated, so a short run has them all."""
    weights, kinds = zip(*_WEIGHTED, strict=True)
    yield from reversed(kinds)
    while True:
        yield chance.choices(kinds, weights)[0]
