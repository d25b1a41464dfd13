"""Steady runs without faults, to see that memory and the outbox stay flat."""

import random
import statistics
import time
from itertools import count

import psutil

from tests.chaos.cluster import open_cluster
from tests.chaos.storm import audit
from tests.chaos.traffic import Traffic
from tests.chaos.workload import workflows
from tests.support.postgres import Postgres

_OUTBOX = "outbox rows"
_SAMPLE_SECONDS = 2
# What a series may gain, by the last word of its name.
_SLACK = {"MB": 5, "descriptors": 10, "threads": 10, "rows": 50}


def soak(folder, *, seed, seconds, runs_per_second):
    """Returns the lines of a report, and the violations."""
    chance, series = random.Random(seed), {}
    with (
        Postgres() as postgres,
        open_cluster(folder, postgres.create_database(), accountants=2) as cluster,
        Traffic(cluster) as traffic,
    ):
        began, samples = time.monotonic(), 0
        for number, source in zip(count(), workflows(chance)):
            if (due := number / runs_per_second) >= seconds:
                break
            time.sleep(max(0, began + due - time.monotonic()))
            traffic.start(source, watch=chance.random() < 0.25)
            if due >= samples * _SAMPLE_SECONDS:
                samples += 1
                for name, value in _sample(cluster):
                    series.setdefault(name, []).append(value)
        _, violations = audit(cluster, traffic)
    lines = [f"{number} runs in {seconds:.0f} s; the median of each quarter, and the peak:"]
    for name, values in series.items():
        medians = "".join(f"{median:8.1f}" for median in _quarters(values))
        lines.append(f"{name:28}{medians}{max(values):10.1f}")
    if grown := growing(series):
        violations["all_stays_flat"] = grown
    return lines, violations


def growing(series):
    """The first quarter is left out, since it loads the SDKs and fills the caches."""
    found = []
    for name, values in series.items():
        _, early, _, late = _quarters(values)
        if late - early > _SLACK[name.split()[-1]]:
            found.append(f"{name} grew from {early:.1f} to {late:.1f}")
    return found


def _quarters(values):
    size = len(values)
    return [statistics.median(values[size * n // 4 : size * (n + 1) // 4]) for n in range(4)]


def _sample(cluster):
    yield _OUTBOX, cluster.outbox_depth()
    for replica in cluster.replicas:
        process = psutil.Process(replica.process.popen.pid)
        yield f"{replica.name} MB", process.memory_info().rss / 1e6
        yield f"{replica.name} descriptors", process.num_fds()
        yield f"{replica.name} threads", process.num_threads()
