"""What the reports show of a real run with sub-runs, which failed and was resumed."""

import re

SPEND = (
    """echo '{"model": "mine", "input_tokens": 1, "output_tokens": 0}' >> $RUNTALLY_USAGE_FILE"""
)
CHILD = f"""
nodes:
  - id: check
    bash: |
      {SPEND}
      test "$ARGUMENTS" != 2 || {{ seq 2000 >&2; printf '\\033[31mno rows\\033[0m' >&2; exit 1; }}
"""
PARENT = f"""
nodes:
  - id: work
    bash: |
      {SPEND}
      echo '[1, 2, 3]'
  - {{id: each, depends_on: [work], workflow: child, fan_out: {{items: $work.output}}}}
  - {{id: build, depends_on: [each], bash: "test -e fixed || {{ echo not fixed >&2; exit 1; }}"}}
"""


def ranking(page, section):
    html = re.search(f'<section id="{section}">.*?</section>', page, re.DOTALL)[0]
    return dict(re.findall('"label">(.*?)</span><span class="n">(.*?)</span>', html))


def test_failures_and_sub_runs_are_in_the_reports(cli):
    cli.home.mkdir(exist_ok=True)
    (cli.home / "prices.yaml").write_text("models:\n  mine: {input: 1000000, output: 0}\n")
    cli.workflow("child", CHILD)
    cli.workflow("parent", PARENT)
    cli("run", "parent", "--no-worktree", status=1)
    cli.write("fixed", "")
    cli("resume", "last")

    for form in ("md", "html"):
        report = cli("report", "last", "--format", form).stdout
        assert "exit status 1: not fixed" in report and "1 of 3 failed" in report
        assert "no rows" in report and "[31m" not in report

    cli.workflow("other", f"nodes:\n  - id: work\n    bash: |\n      {SPEND}\n")
    cli("run", "other", "--no-worktree")
    page = cli("spend", "--format", "html").stdout
    assert ranking(page, "cost-by-workflow") == {"parent": "$4.00", "other": "$1.00"}
    nodes = {"check": "$3.00", "work (other)": "$1.00", "work (parent)": "$1.00"}
    assert ranking(page, "cost-by-node") == nodes
