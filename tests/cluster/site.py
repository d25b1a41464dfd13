"""One of our overlays, deployed on the cluster as docs/deploy.md says, and its callers."""

import json
import os
import secrets
import subprocess
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import yaml

from tests.support.certificates import Authority
from tests.support.manifests import DEPLOY, find, new_secrets, output, render, templates_of
from tests.support.models import scrubbed_environment
from tests.support.waiting import wait_until

TEAMS = ["red", "blue"]
SERVICES = {
    "executor": ("50051", "runtally_api.executor.v1.ExecutorService"),
    "accounting": ("50052", "runtally_api.accounting.v1.AccountingService"),
}
PATIENCE_SECONDS = 600
# Our image, under a name that `production` lets a workflow choose.
TOOLCHAIN = "registry.example/toolchains/same:1"


def kubectl(*arguments, objects=()):
    stdin = yaml.safe_dump_all(objects)
    return output("kubectl", "--namespace=runtally", *arguments, input=stdin)


def listed(kinds, selector=""):
    return json.loads(kubectl("get", kinds, f"--selector={selector}", "--output=json"))["items"]


def name_of(one):
    return one["metadata"]["name"]


def pods_of(name):
    """The names of its pods, also of those that are stopping."""
    return [name_of(pod) for pod in listed("pods", f"app.kubernetes.io/name=runtally-{name}")]


def patiently(condition, what):
    """Each look starts a program, so it looks seldom."""
    return wait_until(lambda: condition() or time.sleep(0.5), PATIENCE_SECONDS, what)


def await_rollouts():
    for name in (*SERVICES, "dashboard"):
        kubectl("rollout", "status", f"deployment/runtally-{name}")


def load_images():
    for name in ("runtally", "runtally-services"):
        output("ctr", "images", "import", Path(os.environ["IMAGES"], f"{name}.tar"))
        # The names that the two overlays use.
        names = [f"docker.io/library/{name}:dev", f"registry.example/{name}:0.1.0"]
        output("ctr", "images", "tag", "--force", f"localhost/{name}:1", *names)
    output("ctr", "images", "tag", "--force", "localhost/runtally:1", TOOLCHAIN)


def provider_key(team):
    return f"key-of-team-{team}"


def _secret(name, data):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}


class Site:
    def __init__(self, overlay, folder, database_url, model_url):
        self.overlay, self.folder = overlay, folder
        self.database_url, self._model_url = database_url, model_url
        self.authority = Authority(folder / "tls")
        self.tokens = {team: secrets.token_hex() for team in TEAMS}

    @contextmanager
    def deployed(self):
        try:
            self._deploy()
            yield self
        finally:
            self._remove()

    def _deploy(self):
        kubectl("apply", "--filename", DEPLOY / "kubernetes" / "base" / "namespace.yaml")
        kubectl("create", "--filename=-", objects=[*self._secrets(), self._volume()])
        objects = render(self.overlay)
        # The published PostgreSQL image would need a registry.
        objects = [one for one in objects if name_of(one) != "runtally-postgres"]
        # Two cores cannot grant what the replicas ask for.
        for template in templates_of(objects):
            template["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "10m"
        kubectl("apply", "--warnings-as-errors", "--filename=-", objects=objects)
        replicas = 2 if self.overlay == "production" else 1
        for service in SERVICES:
            patiently(lambda name=service: len(pods_of(name)) == replicas, "the autoscaler")
        await_rollouts()

    def _remove(self):
        """Its pods' logs stay with the cluster's."""
        logs = Path(os.environ["KUBECONFIG"]).with_name(f"{self.overlay}.log")
        options = ["--selector=app.kubernetes.io/part-of", "--prefix", "--tail=-1"]
        logs.write_text(kubectl("logs", *options, "--ignore-errors"))
        # A namespace that still has pods waits out half of their grace period.
        kubectl("delete", "deployments,jobs", "--all")
        kubectl("delete", "pods", "--all", "--now")
        kubectl("delete", "namespace", "runtally")

    def _secrets(self):
        tokens = find(new_secrets(), "Secret", "runtally-tokens")
        for team, token in self.tokens.items():
            for service in SERVICES:
                line = f"{token} run user={team}-user team={team}\n"
                tokens["stringData"][f"{service}-accepts"] += line
        self.tokens |= {name: tokens["stringData"][name] for name in ("operator", "executor")}
        yield tokens
        yield _secret("runtally-database", {f"{name}-url": self.database_url for name in SERVICES})
        for name in (*SERVICES, "dashboard"):
            hosts = f"DNS:runtally-{name},DNS:runtally-{name}.runtally"
            cert, key = self.authority.issue(name, hosts)
            files = {"tls.crt": cert, "tls.key": key, "ca.crt": self.authority.cert}
            yield _secret(f"runtally-{name}-tls", {k: v.read_text() for k, v in files.items()})
        env = scrubbed_environment(self.folder, self._model_url)
        prefixes = ("ANTHROPIC_", "CLAUDE_", "DISABLE_", "OPENAI_")
        providers = {name: value for name, value in env.items() if name.startswith(prefixes)}
        for team in TEAMS:
            keys = dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY"], provider_key(team))
            yield _secret(f"runtally-providers.{team}", providers | keys)
        yield _secret("runtally-git.blue", {"config": "[user]\nname = Team Blue\n"})

    def _volume(self):
        folder = self.folder / "volume"
        folder.mkdir()
        os.chown(folder, 10001, 10001)
        spec = {
            "capacity": {"storage": "100Gi"},
            "accessModes": ["ReadWriteOnce", "ReadWriteMany"],
            "hostPath": {"path": str(folder)},
        }
        metadata = {"generateName": "workspaces-"}
        return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}

    def grpcurl(self, service, method, request, token, transport=None):
        """The finished process. `transport` replaces the options that suit the overlay."""
        command = self._command(service, method, request, token, transport)
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    def _command(self, service, method, request, token, transport=None):
        if transport is None:
            is_plain = self.overlay == "dev"
            transport = ["-plaintext"] if is_plain else [f"-cacert={self.authority.cert}"]
        command = ["grpcurl", *transport, "-H", f"authorization: Bearer {token}"]
        port, name = SERVICES[service]
        address = f"runtally-{service}.runtally:{port}"
        return [*command, "-d", json.dumps(request), address, f"{name}/{method}"]

    def call(self, service, method, caller="red", **request):
        done = self.grpcurl(service, method, request, self.tokens[caller])
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def start(self, nodes, caller="red", container=None, **request):
        """Start a run whose nodes follow each other."""
        for before, node in pairwise(nodes):
            node["depends_on"] = [before["id"]]
        workflow = {"name": "check", "nodes": nodes}
        workflow |= {"container": container} if container else {}
        source = {"files": {"check.yaml": json.dumps(workflow)}}
        return self.call("executor", "StartRun", caller, source=source, **request)["run"]

    def watch(self, run):
        """A process that prints the run's news until it ends or pauses."""
        request = {"run_id": run["run_id"]}
        command = self._command("executor", "WatchRun", request, self.tokens["red"])
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def settled(self, run):
        """The run once it has ended or paused."""

        def look():
            now = self.call("executor", "GetRun", "operator", run_id=run["run_id"])["run"]
            return now["status"] not in ("RUN_STATUS_PENDING", "RUN_STATUS_RUNNING") and now

        return patiently(look, f"the end of run {run['run_id']}")

    def outputs(self, run, caller="red"):
        snapshot = self.call("accounting", "GetResumeSnapshot", caller, run_id=run["run_id"])
        return {node["node_id"]: node.get("output", "") for node in snapshot.get("nodes", ())}
