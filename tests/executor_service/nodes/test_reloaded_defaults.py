STEPS = "def greet(context):\n    return context.inputs['who']\n"


def test_a_reload_reruns_a_function_that_reads_a_changed_default(cli):
    def write(who, last):
        cli.workflow(
            "w",
            f"""
            inputs: {{who: {{default: {who}}}}}
            nodes:
              - {{id: a, call: "steps:greet"}}
              - {{id: b, depends_on: [a], bash: {last}}}
            """,
        )

    cli.write("steps.py", STEPS)
    write("Ada", "exit 1")
    cli("run", "w", status=1)
    write("Grace", "echo $a.output")
    assert cli.json("resume", "last", "--reload")["nodes"]["b"]["output"] == "Grace"
