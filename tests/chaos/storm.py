"""A chaos run: runs and faults in a seeded order, then an audit of the books."""

import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from runtally_api.accounting.v1.spend_pb2 import GetSpendRequest, VerifyLedgerRequest
from tests.chaos import checks
from tests.chaos.cluster import PATIENTLY, open_cluster
from tests.chaos.evidence import RunEvidence, gather
from tests.chaos.faults import Faults
from tests.chaos.traffic import Traffic
from tests.chaos.workload import workflows
from tests.support.postgres import Postgres

LEASE_SECONDS = 3
TAKEOVER_LIMIT_SECONDS = LEASE_SECONDS + 2
_OPTIONS = ("--lease-seconds", LEASE_SECONDS, "--grace-seconds", 0.2, "--max-runs", 64)


@dataclass
class Aftermath:
    runs: list[RunEvidence]
    violations: dict[str, list[str]]
    faults: Counter[str]
    takeover_seconds: list[float]


def storm(folder, *, seed, runs, faults, forks=None, on_fault=lambda number, name: None):
    chance, struck = random.Random(seed), Counter()
    sources = workflows(chance)
    with (
        Postgres(durable=False) as postgres,
        open_cluster(
            folder, postgres.create_database(), *_OPTIONS, accountants=2, forks=forks
        ) as cluster,
        Traffic(cluster) as traffic,
    ):

        def start(count):
            for source in islice(sources, count):
                cancel_after = chance.random() if chance.random() < 0.03 else None
                traffic.start(source, cancel_after=cancel_after, watch=chance.random() < 0.1)

        injector = Faults(cluster, postgres, LEASE_SECONDS)
        for number, fault in enumerate(islice(_in_rounds(injector.kinds(), chance), faults)):
            share = runs * (number + 1) // faults - runs * number // faults
            traffic.wait_for_room()
            start(share - share // 3)
            time.sleep(0.05 + chance.random() / 3)
            on_fault(number + 1, fault.__name__)
            with fault(chance):
                start(share // 3)
            struck[fault.__name__] += 1
        evidence, violations = audit(cluster, traffic)
    return Aftermath(evidence, violations, struck, injector.takeover_seconds)


def audit(cluster, traffic):
    """Let all runs end, and return the evidence with what is wrong in it."""
    started = traffic.finish()
    runs = gather(cluster, traffic.cancelled)
    spend = cluster.ledger.GetSpend(GetSpendRequest(), **PATIENTLY).total
    recount = cluster.ledger.VerifyLedger(VerifyLedgerRequest(), **PATIENTLY).audit
    logs = [life.stderr for replica in cluster.replicas for life in replica.lives]
    overall = {
        "each_start_makes_one_run": checks.stray_runs(runs, started),
        "spend_is_the_sum_of_all_runs": checks.spend_differences(runs, spend),
        "the_ledger_verifies": list(recount.differences),
        "no_caller_gets_an_unexpected_error": sorted(traffic.surprises),
        "no_server_logs_a_traceback": checks.tracebacks(logs),
    }
    return runs, checks.violations(runs) | {name: found for name, found in overall.items() if found}


def describe(aftermath):
    runs = aftermath.runs
    tops = [run for run in runs if not run.parent]
    ends = Counter(run.writes[-1].status for run in tops)
    causes = Counter(
        event.invocation_started.cause for run in tops for event in run.events("invocation_started")
    )
    exact = [run for run in tops if run.writes[-1].usage.complete]
    counted = sum(run.ledger_usage.usage.input_tokens for run in tops)
    late = sum(not held for run in runs for _, held in run.stored)
    yield f"runs: {len(tops)} ({_counts(ends)}), and {len(runs) - len(tops)} sub-runs"
    yield f"workflows: {_counts(Counter(run.workflow for run in tops))}"
    yield f"faults: {aftermath.faults.total()} ({_counts(aftermath.faults)})"
    yield f"invocations: {_counts(causes)}"
    yield f"events: {sum(len(run.stored) for run in runs)}, of which {late} from former holders"
    yield f"totals: {len(exact)} complete, {len(tops) - len(exact)} lower bounds"
    yield f"input tokens: {counted} counted, {checks.bill_of(runs)[0]} billed"
    if seconds := aftermath.takeover_seconds:
        yield (
            f"takeover of {len(seconds)} runs under a lease of {LEASE_SECONDS} s: "
            f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"
        )


def _counts(counter):
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counter.most_common())


def _in_rounds(kinds, chance):
    while True:
        yield from chance.sample(kinds, len(kinds))
