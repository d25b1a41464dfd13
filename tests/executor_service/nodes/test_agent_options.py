"""A node's options, as they reach the model server through the real Claude program."""

import json
import subprocess
import sys

import pytest

from executor_service.providers import get_provider
from executor_service.workflows.loader import load_workflow
from service_kit.errors import InvalidArgument
from tests.executor_service.nodes import projects
from tests.executor_service.nodes.projects import states

project = projects.project


MCP_SERVER = """
import json, os, sys

for line in sys.stdin:
    request = json.loads(line)
    result = {
        "protocolVersion": "2024-11-05",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "notes", "version": "1"},
        "tools": [{"name": os.environ["TOOL"], "inputSchema": {"type": "object"}}],
    }
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


async def test_options_reach_the_agent(project):
    project.write("server.py", MCP_SERVER)
    server = {"command": sys.executable, "args": ["server.py"], "env": {"TOOL": "$TOOL_NAME"}}
    project.write("tools/mcp.json", json.dumps({"mcpServers": {"notes": server}}))
    project.write(".runtally/config.yaml", "env: {TOOL_NAME: jot}")
    project.write(".runtally/commands/ask.md", "About $INPUTS.topic. [[model tag=a]]")
    project.write(
        ".claude/skills/pruning/SKILL.md",
        "---\nname: pruning\ndescription: Prunes pear trees.\n---\nCut.",
    )
    run = await project.run("""
        model: claude-sonnet-4-6
        effort: low
        nodes:
          - {id: topic, bash: echo pears}
          - id: a
            depends_on: [topic]
            command: ask
            with: {topic: $topic.output}
            systemPrompt: You know $topic.output well.
            denied_tools: [Write]
            mcp: tools/mcp.json
            skills: [pruning]
            agents:
              taster: {description: Tastes $INPUTS.topic, prompt: Taste them.}
    """)
    assert run["status"] == "completed"
    (text,) = project.sent("a")
    for expected in (
        "About pears.",
        "know pears well",
        "Tastes pears",
        "Prunes pear",
        "notes__jot",
    ):
        assert expected in text
    body = json.loads(text)
    assert (body["model"], body["output_config"]["effort"]) == ("claude-sonnet-4-6", "low")
    assert {"Bash", "Write"} & {tool["name"] for tool in body["tools"]} == {"Bash"}


async def test_tool_limits_and_hooks_hold(project):
    run = await project.run("""
        nodes:
          - {id: none, allowed_tools: [], prompt: "[[model tag=none]]"}
          - {id: free, prompt: "[[model tools=1 run='touch free $ARTIFACTS_DIR/note']]"}
          - id: guarded
            prompt: "[[model tag=guarded tools=1 run='touch guarded']]"
            allowed_tools: [Bash]
            hooks:
              PreToolUse:
                - matcher: Bash
                  response:
                    hookSpecificOutput:
                      hookEventName: PreToolUse
                      permissionDecision: deny
                      permissionDecisionReason: Not today
    """)
    assert run["status"] == "completed"
    assert not json.loads(project.sent("none")[0]).get("tools")
    assert "Not today" in project.sent("guarded")[-1]
    assert [(project.folder / name).exists() for name in ("free", "guarded")] == [True, False]


async def test_a_missing_command_fails_only_its_node(project):
    run = await project.run("nodes: [{id: a, command: absent}, {id: b, bash: 'true'}]")
    assert states(run) == {"a": "failed", "b": "completed"}
    assert "no command `absent`" in run["error"]
    assert "no command `absent`" in project.warnings[0]


def load(node, top=""):
    return load_workflow(
        {"w.yaml": f"name: w\n{top}\nnodes: [{{id: a, prompt: x, {node}}}]"}, "w.yaml"
    )


def hook(response, event="PreToolUse", matcher="Bash"):
    return f"hooks: {json.dumps({event: [{'matcher': matcher, 'response': response}]})}"


@pytest.mark.parametrize(
    ("node", "top", "words"),
    [
        (hook({}, "SessionStart"), "", "`SessionStart` is not a hook event that a node can answer"),
        (hook({}, matcher="Bash("), "", "is not a regular expression"),
        (hook({"permissionDecision": "deny"}), "", "cannot have `permissionDecision`"),
        (hook({"decision": "deny"}), "", "must be one of approve, block"),
        (hook({"hookSpecificOutput": {"permissionDecision": "block"}}), "", "one of allow, deny"),
        (hook({"hookSpecificOutput": {"hookEventName": "Stop"}}), "", "hookEventName: PreToolUse"),
        (hook({}), "provider: codex", "cannot enforce `hooks`"),
        ("provider: codex", "sandbox: {enabled: true}", "cannot enforce `sandbox`"),
        ("provider: codex, settingSources: []", "", "cannot enforce `settingSources`"),
        ("sandbox: {enable: true}", "", "`sandbox` needs `enabled: true`"),
    ],
)
def test_guard_that_would_do_nothing_is_a_load_error(node, top, words):
    with pytest.raises(InvalidArgument) as raised:
        load(node, top)

    assert words in str(raised.value)


def test_workflows_sandbox_does_not_keep_a_plain_api_from_loading():
    (warning,) = load("provider: openai, model: m", "sandbox: {enabled: true}").warnings

    assert "`sandbox` is ignored" in warning


async def test_hook_holds_without_an_event_name(project):
    denial = hook({"hookSpecificOutput": {"permissionDecision": "deny"}}, matcher="*")
    run = await project.run(f"""
        nodes:
          - {{id: a, prompt: "[[model tag=a tools=1 run='touch made']]", {denial}}}
          - {{id: b, depends_on: [a], bash: "test ! -e made"}}
    """)

    assert states(run) == {"a": "completed", "b": "completed"}


async def test_a_node_loads_exactly_the_plugins_that_it_names(project):
    plugins = [{"name": name, "source": f"./{name}"} for name in ("pears", "figs")]
    market = {"name": "orchard", "owner": {"name": "us"}, "plugins": plugins}
    project.write("market/.claude-plugin/marketplace.json", json.dumps(market))
    for name in ("pears", "figs"):
        project.write(f"market/{name}/.claude-plugin/plugin.json", json.dumps({"name": name}))
        agent = f"---\nname: taster\ndescription: Tastes {name}.\n---\nTaste."
        project.write(f"market/{name}/agents/taster.md", agent)
    for command in (
        "marketplace add ./market",
        "install pears@orchard",
        "install figs@orchard",
        "disable pears@orchard",
    ):
        argv = [get_provider("claude").bundled_path, "plugin", *command.split()]
        subprocess.run(argv, cwd=project.folder, check=True, capture_output=True)
    run = await project.run("""
        model: ['@undefined', claude-sonnet-4-6]
        effort: persistent
        nodes:
          - id: named
            plugins: [pears@orchard]
            mcp: {path: absent.json, optional: true}
            prompt: "[[model tag=named]]"
          - {id: missing, plugins: [plums@orchard], prompt: "[[model tag=missing]]"}
    """)
    (text,) = project.sent("named")
    assert ("Tastes pears" in text, "Tastes figs" in text) == (True, False)
    assert json.loads(text)["output_config"]["effort"] == "max"
    assert "plugin plums@orchard is not installed" in run["nodes"]["missing"]["error"]
    assert not project.sent("missing")
