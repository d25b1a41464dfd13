"""The Kubernetes manifests, rendered."""

import subprocess
from pathlib import Path

import yaml

from tests.support.programs import require_program

DEPLOY = Path(__file__).parents[2] / "deploy"


def output(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def render(overlay):
    text = output(require_program("kubectl"), "kustomize", DEPLOY / "kubernetes" / overlay)
    return list(yaml.safe_load_all(text))


def new_secrets():
    """The Secrets of the dev overlay."""
    return list(yaml.safe_load_all(output("bash", DEPLOY / "kubernetes" / "new-secrets", "dev")))


def find(objects, kind, name):
    (found,) = [one for one in objects if (one["kind"], one["metadata"]["name"]) == (kind, name)]
    return found


def pod_of(objects, service):
    return find(objects, "Deployment", f"runtally-{service}")["spec"]["template"]["spec"]


def environment_of(container, objects):
    """The variables that kubelet would set."""
    env = {}
    for source in container["envFrom"]:
        env |= find(objects, "ConfigMap", source["configMapRef"]["name"])["data"]
    for entry in container["env"]:
        if "value" in entry:
            env[entry["name"]] = entry["value"]
        elif reference := entry["valueFrom"].get("secretKeyRef"):
            secret = find(objects, "Secret", reference["name"])
            env[entry["name"]] = secret["stringData"][reference["key"]]
    return env


def templates_of(objects):
    """The pod template of each object that has one."""
    for one in objects:
        holder = one.get("spec", one)
        holder = holder["jobTemplate"]["spec"] if "jobTemplate" in holder else holder
        if "template" in holder:
            yield holder["template"]
