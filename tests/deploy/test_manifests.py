import json
import os
import secrets
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from runtally.cli.serving import serve
from runtally.ui.command import check_exposure, ui
from service_kit.addresses import TcpAddress
from tests.support.certificates import Authority
from tests.support.manifests import (
    DEPLOY,
    environment_of,
    new_secrets,
    output,
    pod_of,
    render,
    templates_of,
)
from tests.support.programs import require_program
from tests.support.waiting import free_port, wait_until

OVERLAYS = ["dev", "production"]
SERVICES = ["accounting", "executor"]


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    """Runs kubectl against a real API server on loopback, with no nodes."""
    folder = tmp_path_factory.mktemp("kubernetes")
    authority = Authority(folder / "tls")
    cert, key = authority.issue("server")
    token, port = secrets.token_hex(), free_port()
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (folder / "kubeconfig").touch()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    etcd = [require_program("etcd"), "--data-dir=etcd", f"--listen-peer-urls={peers}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    api_server = [
        require_program("kube-apiserver"),
        f"--etcd-servers={store}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={port}",
        "--endpoint-reconciler-type=none",
        f"--tls-cert-file={cert}",
        f"--tls-private-key-file={key}",
        "--token-auth-file=tokens.csv",
        "--authorization-mode=RBAC",
        "--service-cluster-ip-range=10.96.0.0/24",
        "--service-account-issuer=test",
        f"--service-account-key-file={cert}",
        f"--service-account-signing-key-file={key}",
    ]
    client = [require_program("kubectl"), "--kubeconfig=kubeconfig", "--cache-dir=cache"]
    client += [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={authority.cert}"]

    def kubectl(*arguments, objects=()):
        command = [*client, f"--token={token}", "--warnings-as-errors", *arguments]
        stdin = yaml.safe_dump_all(objects)
        return subprocess.run(command, cwd=folder, input=stdin, capture_output=True, text=True)

    with ExitStack() as stack, open(folder / "log", "w") as log:
        for command in (etcd, api_server):
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)

        def is_ready():
            assert process.poll() is None, (folder / "log").read_text()[-2000:]
            return kubectl("get", "--raw=/readyz").returncode == 0

        wait_until(is_ready, 120)
        # A dry run does not create the namespace, whose labels switch Pod Security on.
        created = kubectl("apply", "-f", DEPLOY / "kubernetes" / "base" / "namespace.yaml")
        assert created.returncode == 0, created.stderr
        yield kubectl


def test_a_real_api_server_accepts_the_overlays_and_would_notice_a_privileged_pod(kubectl):
    for overlay in OVERLAYS:
        objects = render(overlay) + new_secrets()
        done = kubectl("apply", "--dry-run=server", "-f", "-", objects=objects)
        assert done.returncode == 0, done.stderr
    pod_of(objects, "executor")["containers"][0]["securityContext"].pop("capabilities")
    done = kubectl("apply", "--dry-run=server", "-f", "-", objects=objects)
    assert done.returncode != 0 and 'PodSecurity "restricted' in done.stderr


def test_a_real_api_server_accepts_the_cron_job_in_a_restricted_namespace(kubectl):
    example = DEPLOY.parent / "examples" / "unattended" / "cronjob.yaml"
    done = kubectl("apply", "--dry-run=server", "--namespace=runtally", "-f", example)
    assert done.returncode == 0, done.stderr


def parse(arguments):
    """The options that the real CLI reads from these arguments."""
    group, service, *options = arguments
    assert group == "serve"
    return serve.commands[service].make_context(service, options).params


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_pod_agrees_with_its_command(overlay, service):
    objects = render(overlay) + new_secrets()
    pod = pod_of(objects, service)
    (container,) = pod["containers"]
    options, env = parse(container["args"]), environment_of(container, objects)
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert options["listen"].endswith(f":{ports['grpc']}")
    assert options["status_listen"].endswith(f":{ports['status']}")
    if service == "accounting":
        assert options["otlp_listen"].endswith(f":{ports['otlp-http']}")
    before_stop = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert before_stop + options["grace_seconds"] + 5 <= pod["terminationGracePeriodSeconds"]
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
    assert all(value.startswith(mounts) for value in env.values() if value.startswith("/"))
    assert ("RUNTALLY_TLS_KEY" in env) == (overlay == "production")
    assert ("RUNTALLY_ALLOW_PLAINTEXT" in env) == (overlay == "dev")


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_dashboard_would_start_and_has_no_token(overlay, monkeypatch):
    objects = render(overlay)
    (container,) = pod_of(objects, "dashboard")["containers"]
    env = environment_of(container, objects)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    options = ui.make_context("ui", container["args"][1:]).params
    listen = TcpAddress.parse(options["listen"])
    check_exposure(listen, options["url"], has_tls="RUNTALLY_TLS_KEY" in env)
    assert listen.port == container["ports"][0]["containerPort"]
    assert not {"RUNTALLY_TOKEN", "RUNTALLY_TOKEN_FILE", "RUNTALLY_DB"} & set(env)


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_selector_finds_a_pod_and_no_secret_is_committed(overlay):
    objects = render(overlay)
    specs = [one.get("spec", {}) for one in objects]
    pods = [template["metadata"]["labels"] for template in templates_of(objects)]
    for spec in specs:
        selector = spec.get("selector") or spec.get("podSelector")
        if selector and "matchExpressions" not in selector:
            labels = selector.get("matchLabels", selector)
            assert any(labels.items() <= pod.items() for pod in pods), selector
    assert "Secret" not in {one["kind"] for one in objects}


def test_compose_needs_its_secrets_and_publishes_only_on_loopback():
    command = [require_program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config"]
    env = {"PATH": os.environ["PATH"], "POSTGRES_PASSWORD": "a-password"}
    assert "RUNTALLY_TOKEN" in subprocess.run(command, env=env, capture_output=True).stderr.decode()
    config = json.loads(output(*command, "--format=json", env=env | {"RUNTALLY_TOKEN": "a-token"}))
    for name in SERVICES:
        service = config["services"][name]
        options = parse(service["command"])
        listeners = {options["listen"], options.get("otlp_listen", options["listen"])}
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert {f"0.0.0.0:{port['target']}" for port in service["ports"]} == listeners
