"""Stands in for an agent: it says what it does, and reports made-up usage."""

import asyncio
import itertools
import random

STEPS = [
    "Read: shop/dates.py",
    "Grep: order_day",
    "Read: tests/test_orders.py",
    "Edit: shop/dates.py",
    "Bash: pytest -q tests/test_orders.py",
]


async def agent(context):
    inputs = context.inputs
    dice = random.Random(f"{context.message} {inputs['reply']}")
    is_slow = inputs.get("pace") == "slow" and inputs.get("long")
    turns = 150 if is_slow else dice.randint(5, 11)
    for step in itertools.islice(itertools.cycle(dice.sample(STEPS, len(STEPS))), turns):
        context.log(step)
        tokens = dice.randint(30_000, 90_000)
        context.report_usage(
            model=inputs.get("model", "claude-sonnet-4-6"),
            input_tokens=tokens,
            cache_read_tokens=int(tokens * 0.92),
            output_tokens=dice.randint(200, 1500),
        )
        await asyncio.sleep(dice.uniform(3, 9) if is_slow else 0.08)
    if inputs.get("edits"):
        file = context.directory / "shop" / "dates.py"
        file.write_text(file.read_text().replace("placed_at)", "placed_at, shop.time_zone)"))
    return inputs["reply"]
