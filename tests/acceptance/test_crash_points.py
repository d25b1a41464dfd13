"""A server is killed at each crash point in the source, and the books are audited."""

import re
import signal
import time
from contextlib import suppress
from pathlib import Path
from subprocess import TimeoutExpired

import grpc
import pytest

from runtally_api.executor.v1.executor_pb2 import StartRunRequest
from tests.chaos.checks import violations
from tests.chaos.cluster import open_cluster, source
from tests.chaos.evidence import gather
from tests.chaos.traffic import Traffic
from tests.chaos.workload import SCRIPTS, script
from tests.support.waiting import PATIENCE_SECONDS, wait_until

ROOT = Path(__file__).parents[2]
CALLS = [
    (package.removesuffix("_service"), argument)
    for package in ("accounting_service", "executor_service", "runtally", "service_kit")
    for path in sorted((ROOT / package).rglob("*.py"))
    for argument in re.findall(r"(?<!def )\bcrash_point\(\s*([^)]*?)\s*\)", path.read_text())
]
POINTS = sorted({(service, argument.strip('"')) for service, argument in CALLS})


@pytest.fixture(scope="module")
def cluster(postgres, tmp_path_factory, forks):
    folder, url = tmp_path_factory.mktemp("crashes"), postgres.create_database()
    with open_cluster(
        folder, url, "--lease-seconds", 3, accountants=2, started=1, forks=forks
    ) as cluster:
        cluster.accountants[1].kill()
        yield cluster


def test_the_points_are_found_and_each_has_a_name_of_its_own():
    assert {service for service, _ in POINTS} == {"accounting", "executor"}
    assert all(re.fullmatch(r'"[\w.]+"', argument) for _, argument in CALLS)
    assert len(POINTS) == len(CALLS)


@pytest.mark.parametrize(("service", "point"), POINTS, ids=[point for _, point in POINTS])
def test_a_crash_at_this_point_is_survived(cluster, service, point):
    survivor, doomed = cluster.executors if service == "executor" else cluster.accountants
    # The second pass comes in mid-run, with usage on its way. A takeover has only one.
    passes = 1 if "takeover" in point else 2
    began = time.time()
    doomed.start(env={"RUNTALLY_CRASH_AT": f"{point}:{passes}"})
    try:
        if "takeover" in point:
            survivor.submit(source("w", script("a", 3)))
            survivor.freeze()
        elif service == "executor":
            _start_runs_until_it_dies(doomed, through=doomed)
        else:
            survivor.front.sever()
            _start_runs_until_it_dies(doomed, through=cluster.executors[0])
        assert doomed.wait_for_exit() == -signal.SIGKILL
    finally:
        doomed.kill()
        survivor.wake()
        survivor.front.mend()
    with Traffic(cluster) as traffic:
        traffic.finish()
    runs = gather(cluster, since=began)
    assert runs and violations(runs) == {} and not traffic.surprises


def _start_runs_until_it_dies(doomed, through):
    def has_died():
        with suppress(grpc.RpcError):
            through.stub.StartRun(StartRunRequest(source=SCRIPTS), timeout=PATIENCE_SECONDS)
            with suppress(TimeoutExpired):
                doomed.process.popen.wait(0.5)
        return not doomed.process.alive

    wait_until(has_died, what="the crash point to be reached")
