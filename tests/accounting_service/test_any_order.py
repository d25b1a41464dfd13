"""Seeded histories, shuffled, repeated and re-batched over two replicas, against a plain model."""

import asyncio
import math
import random
from collections import defaultdict
from datetime import timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from runtally_api.accounting.v1 import accounting_pb2 as pb
from tests.support.ledger import Script, at, figures, open_ledger, usage

ZONE = "Asia/Kathmandu"
RATES = {"m-5": (3, 15), "cent": (10000, 0)}


class History:
    """Makes events, and keeps beside them what they must add up to: one row for each response."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.events = []
        self.rows = []
        self.outputs = {}
        self.earlier_outputs = {}
        self.time = at("2027-03-01T00:00:00")
        self.roots = [f"run-{n}" for n in range(4)]
        for root in self.roots:
            self.add_run(root, root, {})

    def add_run(self, root, run_id, origin):
        pick = self.random.choice
        labels = pick([{}, {"team": "red"}, {"team": "blue", "site": "x"}])
        origin = {"workflow": pick(["fix", "review"]), "labels": labels, **origin}
        run = {"root": root, "run": run_id, "workflow": origin["workflow"]}
        run["label:team"] = labels.get("team", "")
        numbered = self.random.random() < 0.6
        calls = defaultdict(list)
        invocations = self.random.randint(1, 3)
        for invocation in range(1, invocations + 1):
            script = Script(run_id, invocation, self.time, **origin)
            ends = self.random.random() < 0.6
            closed = ends or invocation < invocations
            for node in self.random.sample("abcd", self.random.randint(1, 3)):
                attempts = pick([1, 1, 2, 3, 12])
                for number in range(1, attempts + 1):
                    last = number == attempts
                    where = {"attempt": number if numbered else 0}
                    about = run | {"node": node}
                    if self.random.random() < 0.25:
                        self.add_free_attempt(script, about, where)
                    else:
                        calls[node].append(self.add_call(script, about, where, last, closed))
            if ends:
                script.end()
            self.events += script.events
        for of_node in calls.values():
            settle_fates(of_node)
        if run_id.count("/") < 2 and self.random.random() < 0.6:
            self.add_run(root, f"{run_id}/kid", {"parent_run_id": run_id, "parent_node_id": "sub"})

    def add_free_attempt(self, script, about, where):
        node, key = about["node"], (about["run"], about["node"])
        kind = self.random.choice(["skipped", "not_sent", "restored"])
        if kind == "restored":
            script.add(node, node_started={"spends_nothing": True}, **where)
            script.complete(node, output="restored", **where)
            self.outputs[key] = "restored"
            self.earlier_outputs.pop(key, None)
            return
        if kind == "skipped":
            script.add(node, node_skipped={}, **where)
        else:
            script.add(node, node_started=self.start_of_call(node), **where)
            script.add(node, node_failed={"not_sent": True}, **where)
        self.earlier_outputs.setdefault(key, self.outputs.get(key, ""))
        self.outputs[key] = ""

    def start_of_call(self, node):
        continues = node in "ab" and self.random.random() < 0.5
        return {"provider": "claude", "continues_session": "s" * continues}

    def add_call(self, script, about, where, is_last, closed):
        pick, node = self.random.choice, about["node"]
        self.tick(script)
        start = self.start_of_call(node)
        script.add(node, node_started=start, **where)
        self.earlier_outputs.pop((about["run"], node), None)
        rows = {}
        unknown = {**about, "model": "", "input": 0, "output": 0, "time": self.time}
        endings = ["completed", "completed", "aggregate", "failed", "superseded", "timeout"]
        ending = pick([*endings, "none"] if is_last else endings)
        ids = pick([1, 2, 3, 80])
        for _ in range(pick([0, 1, 2, 4]) if ids < 80 else 10):
            self.tick(script)
            responses = [self.response(about, rows, ids) for _ in range(1 if ids < 80 else 6)]
            script.report(node, *responses, **where)

        self.outputs[about["run"], node] = ""
        if ending == "aggregate":
            rows = {}
            final = self.response(about, rows, 1, good=True)
            final.input_tokens = rows["0"]["input"] = 10**6
            script.add(node, node_completed={"usage": final}, **where)
        elif ending == "completed":
            output = self.outputs[about["run"], node] = "é" * pick([1, 5000])
            script.complete(node, output=output, **where)
        elif ending == "failed":
            script.fail(node, **where)
        elif ending != "none":
            script.stop(node, ending.upper(), **where)

        rows = list(rows.values()) or ([] if ending == "failed" else [unknown | {"valid": False}])
        fate = {"aggregate": "completed", "timeout": "failed"}.get(ending, ending)
        fate = "failed" if fate == "none" and closed else fate
        for row in rows:
            row["short"] = row.get("short", True) or ending in ("superseded", "timeout", "none")
        self.rows += rows
        return {"fate": fate, "rows": rows, "continues": start["continues_session"]}

    def response(self, about, rows, ids, good=False):
        response_id = str(self.random.randrange(ids))
        model = self.random.choice(["m-5", "m-5", "m-5", "cent", "m-5-mini"])
        row = {**about, "model": model, "time": self.time}
        if not good and self.random.random() < 0.03:
            rows.setdefault(response_id, row | {"input": 0, "output": 0, "valid": False})
            rows[response_id]["short"] = True
            return usage(math.nan, 1, response_id, model)
        tokens = {"input": self.random.randint(1, 900), "output": self.random.randint(0, 90)}
        partial = not good and self.random.random() < 0.03
        rows[response_id] = row | tokens | {"valid": True, "short": partial}
        return usage(*tokens.values(), response_id, model, partial=partial)

    def tick(self, script):
        script.time = self.time = self.time + timedelta(minutes=self.random.choice([0, 1, 50]))

    def batches(self, reach):
        """With repeats, and each event delayed by up to `reach` places."""
        events = self.events + self.random.sample(self.events, len(self.events) // 4)
        order = {index: index + self.random.uniform(0, reach) for index in range(len(events))}
        events = [events[index] for index in sorted(order, key=order.get)]
        while events:
            size = self.random.choice([1, 2, 7, 40])
            yield events[:size]
            events = events[size:]


def settle_fates(calls):
    chains = []
    for call in calls:
        if not (chains and call["continues"]):
            chains.append([])
        chains[-1].append(call)
    for number, chain in enumerate(chains, 1):
        repeated = any(call["fate"] == "completed" for later in chains[number:] for call in later)
        for index, call in enumerate(chain):
            fate = chain[-1]["fate"]
            if any(each["fate"] == "completed" for each in chain[index:]):
                fate = "repeated" if repeated else "completed"
            for row in call["rows"]:
                row["fate"] = fate


def expected(rows):
    short = any(row["short"] for row in rows)
    valid = [row for row in rows if row["valid"]]
    priced = [row for row in valid if row["model"] in RATES]
    tokens = f"{sum(row['input'] for row in valid)}/{sum(row['output'] for row in valid)}"
    tokens = tokens if not short else f">={tokens}" if valid else "?"
    cost_short = short or len(priced) < len(valid)
    if cost_short and not priced:
        return f"{tokens} $?"
    millionths = sum(
        row["input"] * RATES[row["model"]][0] + row["output"] * RATES[row["model"]][1]
        for row in priced
    )
    return f"{tokens} {'>=' * cost_short}${(Decimal(millionths) / 10**6).normalize():f}"


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return {name: expected(group) for name, group in groups.items()}


def local_day(row):
    return row["time"].astimezone(ZoneInfo(ZONE)).date().isoformat()


def check_waste(waste, rows):
    for fate in ("failed", "superseded", "repeated"):
        assert figures(getattr(waste, fate)) == expected([r for r in rows if r["fate"] == fate])


async def check_run(ledger, history, root):
    rows = [row for row in history.rows if row["root"] == root]
    totals = await ledger.ask("GetRunUsage", run_id=root)
    assert figures(totals.usage) == expected(rows)
    assert figures(totals.own_usage) == expected([row for row in rows if row["run"] == root])
    done = [row for row in rows if row["fate"] in ("completed", "repeated")]
    assert figures(totals.completed_usage) == expected(done)

    parts = await ledger.ask("GetRunBreakdown", run_id=root)
    by_node = grouped(rows, lambda row: row["node"] if row["run"] == root else "sub")
    assert {key: figures(each) for key, each in parts.by_node.items()} == by_node
    by_model = grouped(rows, lambda row: row["model"])
    assert {key: figures(each) for key, each in parts.by_model.items()} == by_model
    check_waste(parts.waste, rows)

    calls = await ledger.calls(root, page_size=7)
    assert calls == await ledger.calls(root)
    for sums in ([call.usage for call in calls], parts.by_invocation.values()):
        assert sum(each.input_tokens for each in sums) == totals.usage.input_tokens
        assert sum(Decimal(each.cost_usd or 0) for each in sums) == Decimal(
            totals.usage.cost_usd or 0
        )
    outputs = {node: text for (run, node), text in history.outputs.items() if run == root}
    records = await ledger.nodes(root)
    assert {node.node_id: node.output for node in records} == outputs
    for node in records:
        assert node.earlier.output == history.earlier_outputs.get((root, node.node_id), "")


@pytest.mark.parametrize("seed", range(6))
async def test_every_answer_equals_the_plain_model(ledger, database_url, prices_file, seed):
    history = History(seed)
    batches = list(history.batches(reach=[0, 10, 10**6][seed % 3]))
    if seed % 2:
        async with open_ledger(database_url, prices_file) as replica:
            halves = ledger.send_batches(batches[::2]), replica.send_batches(batches[1::2])
            responses = [each for half in await asyncio.gather(*halves) for each in half]
    else:
        responses = [await ledger.send(*batch) for batch in batches]

    verdicts = [verdict for response in responses for verdict in response.verdicts]
    assert verdicts.count(pb.VERDICT_STORED) == len(history.events)
    assert set(verdicts) == {pb.VERDICT_STORED, pb.VERDICT_DUPLICATE}
    for root in history.roots:
        await check_run(ledger, history, root)

    days = sorted({local_day(row) for row in history.rows})
    for since, until in [("", ""), (days[1], days[-2]), (days[1], days[1])]:
        rows = [row for row in history.rows if since <= local_day(row) <= (until or "9")]
        window = {"since": since, "until": until, "time_zone": ZONE}
        for by in ("model", "workflow", "day", "label:team"):
            key = local_day if by == "day" else lambda row, by=by: row[by]
            assert await ledger.spend(by, page_size=3, **window) == grouped(rows, key)
            page = await ledger.ask("GetSpend", by=by, **window)
            assert figures(page.total) == expected(rows)
            check_waste(page.waste, rows)

    chance = random.Random(seed)
    rows = [row | {"day": local_day(row), "month": local_day(row)[:7]} for row in history.rows]
    keys = ["model", "workflow", "node", "run", "day", "month", "label:team"]
    for _ in range(15):
        by = chance.sample(keys, chance.randint(1, 3))
        by += ["workflow"] * ("node" in by)
        where = [
            (key, chance.choice(rows)[key]) for key in chance.choices(keys, k=chance.randint(0, 3))
        ]
        chosen = [row for row in rows if all((key, row[key]) in where for key, _ in where)]
        filters = [{"key": key, "value": value} for key, value in where]
        pages = await ledger.pages(
            "GetSpend", group_by=by, where=filters, time_zone=ZONE, page_size=40
        )
        found = {tuple(row.keys): figures(row.usage) for page in pages for row in page.rows}
        assert found == grouped(chosen, lambda row, by=by: tuple(row[key] for key in by))
    assert (await ledger.ask("VerifyLedger")).audit.differences == []
