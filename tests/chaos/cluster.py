"""Replicas of both services on one PostgreSQL database, each link through a proxy."""

import json
import signal
import urllib.request
from contextlib import ExitStack, closing, contextmanager
from itertools import count
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlsplit

import psycopg
from prometheus_client.parser import text_string_to_metric_families

from runtally.client.values import is_active
from runtally_api.accounting.v1.accounting_pb2_grpc import AccountingServiceStub
from runtally_api.executor.v1 import executor_pb2 as api
from runtally_api.executor.v1.executor_pb2_grpc import ExecutorServiceStub
from service_kit.channels import open_channel
from tests.chaos.proxy import Proxy
from tests.support.cli import TOKEN, Cli
from tests.support.models import ModelServer, scrubbed_environment
from tests.support.waiting import PATIENCE_SECONDS, free_port, wait_until

_HERE = Path(__file__).parent
# A channel may still be backing off from a server that has just started again.
PATIENTLY = {"wait_for_ready": True, "timeout": PATIENCE_SECONDS}


class Replica:
    """A server that keeps its port. PostgreSQL knows each of its lives by another `name`."""

    def __init__(self, cluster, service, *arguments):
        self._cluster, self._service = cluster, service
        self._status_address = f"127.0.0.1:{free_port()}"
        self._server = cluster.cli.server(
            service, "--status-listen", self._status_address, *arguments
        )
        self.address = self._server.address
        self.lives = []
        self.to_database = cluster.proxy(urlsplit(cluster.database_url).port)
        self.front = cluster.proxy(self._server.port)

    @property
    def process(self):
        return self.lives[-1]

    def start(self, *arguments, env=None, wait=True):
        self.name = f"{self._service}-{next(self._cluster.numbers)}"
        url = urlsplit(self._cluster.database_url)
        netloc = f"{url.netloc.rpartition(':')[0]}:{self.to_database.port}"
        url = url._replace(netloc=netloc, query=f"application_name={self.name}")
        self._server.start("--db", url.geturl(), *arguments, env=env, wait=False)
        self.lives.append(self._server.process)
        return self.wait_until_listening() if wait else self

    def wait_until_listening(self):
        self._server.wait_until_listening()
        return self

    def kill(self):
        self.process.kill()

    def terminate(self):
        self.process.send(signal.SIGTERM)

    def wait_for_exit(self):
        return self.process.popen.wait(PATIENCE_SECONDS)

    def freeze(self):
        self.process.send(signal.SIGSTOP)

    def wake(self):
        self.process.send(signal.SIGCONT)

    def is_ready(self):
        try:
            return bool(self._page("/readyz"))
        except HTTPError as refusal:
            refusal.close()
            return False

    def metric(self, name):
        """Summed over its labels."""
        families = text_string_to_metric_families(self._page("/metrics"))
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == name)

    def _page(self, path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self._status_address}{path}", timeout=PATIENCE_SECONDS) as page:
            return page.read().decode()


class Executor(Replica):
    def __init__(self, cluster, *arguments):
        fronts = ",".join(f"127.0.0.1:{each.front.port}" for each in cluster.accountants)
        super().__init__(cluster, "executor", "--accounting", fronts, *arguments)
        self.stub = ExecutorServiceStub(cluster.channel(self.address))

    def submit(self, source, **request):
        request = api.StartRunRequest(source=source, **request)
        return self.stub.StartRun(request, **PATIENTLY).run

    def resume(self, run):
        return self.stub.ResumeRun(api.ResumeRunRequest(run_id=run.run_id), **PATIENTLY).run

    def get(self, run):
        return self.stub.GetRun(api.GetRunRequest(run_id=run.run_id), **PATIENTLY)

    def watch(self, run):
        return self.stub.WatchRun(api.WatchRunRequest(run_id=run.run_id), **PATIENTLY)

    def settled(self, run):
        """The run once it has ended or paused."""
        *_, last = self.watch(run)
        assert not is_active(last.run)
        return last.run


class Cluster:
    def __init__(self, stack, folder, database_url, forks):
        self._stack = stack
        self.database_url = database_url
        self.numbers = count(1)
        self.models = stack.enter_context(ModelServer())
        self.node_record = folder / "node-record"
        self.node_record.touch()
        env = scrubbed_environment(folder, self.models.url)
        env["NODE_RECORD"] = str(self.node_record)
        self.cli = stack.enter_context(Cli(folder, env, forks))
        self.accountants, self.executors = [], []

    @property
    def replicas(self):
        return [*self.accountants, *self.executors]

    def proxy(self, port):
        return self._stack.enter_context(closing(Proxy(port)))

    def channel(self, address):
        return self._stack.enter_context(open_channel(address, token=TOKEN))

    def sql(self, query, *values):
        with psycopg.connect(self.database_url, autocommit=True) as connection:
            cursor = connection.execute(query, values or None)
            return cursor.fetchall() if cursor.description else None

    def state_of(self, run):
        """Its status and invocation, read without any executor."""
        query = "SELECT status, invocation FROM executor_runs WHERE id = %s"
        return self.sql(query, run.run_id)[0]

    def outbox_depth(self):
        return self.sql("SELECT count(*) FROM executor_outbox")[0][0]

    def wait_for_outbox(self):
        wait_until(lambda: not self.outbox_depth(), what="an empty outbox")


@contextmanager
def open_cluster(
    folder, database_url, *options, executors=2, accountants=1, started=None, forks=None
):
    """`options` go to the executors, of which the first `started` start. All migrate at once."""
    with ExitStack() as stack:
        cluster = Cluster(stack, folder, database_url, forks)
        cluster.accountants = [Replica(cluster, "accounting") for _ in range(accountants)]
        cluster.executors = [Executor(cluster, *options) for _ in range(executors)]
        addresses = ",".join(each.address for each in cluster.accountants)
        cluster.ledger = AccountingServiceStub(cluster.channel(addresses))
        starting = [*cluster.accountants, *cluster.executors[:started]]
        for replica in [each.start(wait=False) for each in starting]:
            replica.wait_until_listening()
        cluster.sql((_HERE / "witness.sql").read_text())
        yield cluster


def source(name, *nodes, uses=(), **keys):
    """A workflow as a client sends it, with the sub-workflows that it `uses`."""
    files = {f".runtally/workflows/{name}.yaml": json.dumps({"name": name, **keys, "nodes": nodes})}
    for other in uses:
        files |= other.files
    return api.WorkflowFiles(workflow=name, files=files)


def chain(*nodes):
    """Each node depends on the one before it."""
    first, *rest = nodes
    pairs = zip(nodes, rest, strict=False)
    return [first, *(node | {"depends_on": [before["id"]]} for before, node in pairs)]
