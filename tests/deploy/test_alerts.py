import re

import yaml

from tests.support.manifests import DEPLOY, output
from tests.support.programs import require_program

FOLDER = DEPLOY / "prometheus"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]


def test_alerts_fire_when_they_should_and_only_then():
    output(require_program("promtool"), "test", "rules", "alerts_test.yaml", cwd=FOLDER)


def test_the_runbook_covers_every_alert():
    runbook = (DEPLOY.parent / "docs" / "runbook.md").read_text()
    assert set(re.findall(r"`(Runtally\w+)`", runbook)) == {rule["alert"] for rule in RULES}
