"""Start a run, resume it when it fails, and read its totals. Run it from the examples folder."""

from runtally.client import Client, status_name

with Client() as client:
    run = client.start("demo", labels={"team": "docs"}, max_cost_usd="0.50", wait=True)
    print(f"{status_name(run)}: {run.error}")

    run = client.resume(run.run_id, wait=True)
    print(f"{status_name(run)}: {client.output(run.run_id)}")

    usage = client.usage(run.run_id).usage
    bound = "exactly" if usage.cost_complete else "at least"
    print(f"{bound} {usage.input_tokens} in, {usage.output_tokens} out, ${usage.cost_usd}")
