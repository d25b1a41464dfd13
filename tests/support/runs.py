"""Small workflows that spend sample usage, and the figures of a run's JSON."""

import json
import shlex

# A node's time limit that a test waits out. Even on a loaded machine the node gets going first.
SHORT_LIMIT_MS = 4000


def spend(input_tokens, output_tokens, model="claude-sonnet-4-6"):
    """Shell text that reports one response."""
    line = {"model": model, "input_tokens": input_tokens, "output_tokens": output_tokens}
    return f'echo {shlex.quote(json.dumps(line))} >> "$RUNTALLY_USAGE_FILE"'


def tally(name):
    """Shell text that counts how often it ran, for `times`."""
    return f'echo x >> "$HOME/{name}.tally"'


def times(cli, name):
    try:
        with open(f"{cli.env['HOME']}/{name}.tally") as file:
            return len(file.readlines())
    except FileNotFoundError:
        return 0


def once(name, action):
    """Shell text that does `action` only the first time."""
    return f'[ -e "$HOME/{name}.once" ] || {{ touch "$HOME/{name}.once"; {action}; }}'


def bash(node_id, *lines, **keys):
    return {"id": node_id, "bash": "\n".join(lines), **keys}


def write_workflow(cli, name, *nodes, **keys):
    text = json.dumps({"name": name, **keys, "nodes": nodes}, indent=1)
    return cli.write(f".runtally/workflows/{name}.yaml", text)


def figures(totals):
    return totals["input_tokens"], totals["output_tokens"], totals["complete"]


def states(run):
    return {name: node["state"] for name, node in run["nodes"].items()}


def stops(run):
    return [(call["node"], call["state"], call["stop_reason"]) for call in run["stopped_calls"]]
