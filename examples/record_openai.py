"""Record what asyncio code spends on OpenAI's two APIs. Needs OPENAI_API_KEY."""

import asyncio

from openai import AsyncOpenAI

from runtally.recorder import AsyncRecorder

MODEL = "gpt-5"


async def classify(client: AsyncOpenAI, recorder: AsyncRecorder, ticket: str) -> str:
    async with recorder.step("classify", iteration=ticket) as step:
        response = await client.responses.create(model=MODEL, input=f"Bug or request? {ticket}")
        await step.record(response)
        step.output = response.output_text
    return step.output


async def main() -> None:
    tickets = ["Login fails", "Add dark mode"]
    async with (
        AsyncOpenAI(max_retries=0) as client,
        AsyncRecorder("ticket-triage", workflow="triage") as recorder,
    ):
        kinds = await asyncio.gather(*(classify(client, recorder, ticket) for ticket in tickets))
        summary = await client.chat.completions.create(
            model=MODEL, messages=[{"role": "user", "content": f"Summarise: {kinds}"}]
        )
        await recorder.record(summary.usage, model=summary.model, node="summarise")
    print(f"See it with: runtally show {recorder.run_id}")


asyncio.run(main())
