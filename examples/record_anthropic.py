"""Record what your own code spends on Anthropic's API. Needs ANTHROPIC_API_KEY."""

from anthropic import Anthropic

from runtally.recorder import Recorder

MODEL = "claude-sonnet-4-6"

client = Anthropic(max_retries=0)  # A retry inside the SDK may be billed and is never reported.
question = [{"role": "user", "content": "Name three uses of a ledger."}]

with Recorder("ledger-essay", workflow="essay", labels={"team": "docs"}) as recorder:
    answer = client.messages.create(model=MODEL, max_tokens=300, messages=question)
    recorder.record(answer, node="outline")

    # If the stream breaks or the process dies inside a step, the total becomes a lower bound.
    with (
        recorder.step("draft") as step,
        client.messages.stream(model=MODEL, max_tokens=300, messages=question) as stream,
    ):
        step.output = stream.get_final_text()
        step.record(stream.get_final_message())

print(f"See it with: runtally show {recorder.run_id}")
