import json
import re

import requests
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.manifests import DEPLOY, output
from tests.support.programs import require_program
from tests.support.waiting import free_port, wait_until

FOLDER = DEPLOY / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
RUNBOOK = (DEPLOY.parent / "docs" / "runbook.md").read_text()
SPENDS = """
nodes:
  - id: a
    bash: |
      echo '{"model": "m", "input_tokens": 40, "output_tokens": 10}' >> "$RUNTALLY_USAGE_FILE"
"""


def test_alerts_fire_when_they_should_and_only_then():
    output(require_program("promtool"), "test", "rules", "alerts_test.yaml", cwd=FOLDER)


def test_the_runbook_covers_every_alert():
    assert set(re.findall(r"`(Runtally\w+)`", RUNBOOK)) == {rule["alert"] for rule in RULES}


def test_every_query_of_the_dashboard_parses():
    queries = [query.replace("$__rate_interval", "5m") for query in QUERIES]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    text = json.dumps({"groups": [{"name": "dashboard", "rules": rules}]})
    output(require_program("promtool"), "check", "rules", "/dev/stdin", input=text)


def scrape(ports):
    """The families of metrics on these status ports, which need no token."""
    with requests.Session() as direct:
        direct.trust_env = False
        pages = [direct.get(f"http://127.0.0.1:{port}/metrics").text for port in ports]
    return [family for page in pages for family in text_string_to_metric_families(page)]


def test_the_servers_measure_runs_and_budgets_and_have_every_metric_that_is_read(cli):
    ports = [free_port(), free_port()]
    cli.env["RUNTALLY_STATUS_LISTEN"] = str(ports[0])
    cli.serve("--status-listen", ports[1], "--max-runs", 1)

    def values(name):
        samples = [sample for family in scrape(ports) for sample in family.samples]
        return {tuple(one.labels.values()): one.value for one in samples if one.name == name}

    cli.workflow("spends", SPENDS)
    cli.workflow("asks", "nodes: [{id: a, approval: {message: Well}}]")
    cli.workflow("blocks", "nodes: [{id: a, bash: sleep 600}]")
    cli("budget", "set", "team=docs", "--per", "day", "--max-tokens", 200)
    cli("run", "spends", "--label", "team=docs")
    cli("run", "asks", status=3)
    for _ in range(3):
        cli("run", "blocks", "--detach", "--empty")

    wait_until(lambda: values("runtally_runs_queued") == {(): 2})
    assert values("runtally_runs_paused") == {(): 1}
    assert values("runtally_run_seconds_count") == {("completed",): 1}
    assert values("runtally_budget_used_ratio") == {("team=docs", "day"): 0.25}
    cli("budget", "delete", "team=docs", "--per", "day")
    assert values("runtally_budget_used_ratio") == {}

    def family_names(text):
        return {re.sub("_(total|bucket)$", "", name) for name in re.findall(r"runtally_\w+", text)}

    exported = {family.name for family in scrape(ports) if not family.name.endswith("_created")}
    assert family_names(" ".join([*QUERIES, *(rule["expr"] for rule in RULES)])) <= exported
    assert family_names(RUNBOOK) == {name for name in exported if name.startswith("runtally_")}
