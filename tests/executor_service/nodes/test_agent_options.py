"""A node's options, as they reach the model server through the real Claude program."""

import json
import sys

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
