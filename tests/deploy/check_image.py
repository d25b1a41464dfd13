"""Builds the image, and runs a workflow on a pair started from it as the dev overlay says.

`make check-image` runs this. It needs root, buildah, debootstrap, kubectl and PostgreSQL. The base
image is bootstrapped from Debian's packages, so no container registry or engine is needed.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
from sqlalchemy import make_url

from tests.support.manifests import (
    DEPLOY,
    environment_of,
    find,
    new_secrets,
    output,
    pod_of,
    render,
)
from tests.support.models import ModelServer, scrubbed_environment
from tests.support.postgres import Postgres
from tests.support.servers import ServerProcess
from tests.support.waiting import wait_until

IMAGE = "localhost/runtally"
# buildah's own limits can be above the machine's.
LIMITS = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
HOSTS = "127.0.0.1 localhost runtally-accounting runtally-executor runtally-postgres\n"
WORKFLOW = """\
name: in-the-image
nodes:
  - id: who
    bash: |
      echo '{"model": "claude-sonnet-4-6", "input_tokens": 40, "output_tokens": 4}' \\
        >> "$RUNTALLY_USAGE_FILE"
      echo "$(id -u) ${RUNTALLY_DB:-no-url} ${RUNTALLY_TOKEN_FILE:-no-token}"
  - id: ask
    depends_on: [who]
    provider: claude
    model: claude-sonnet-4-6
    prompt: "[[model tag=ask in=60 out=6]]"
  - id: commit
    depends_on: [ask]
    provider: codex
    model: gpt-5.5
    prompt: "[[model in=0 out=1 tools=1 run='git init -q && git commit --allow-empty -m made']]"
  - id: committed
    depends_on: [commit]
    bash: git log --format=%s && ls /var/lib/runtally/codex/sessions >/dev/null
"""


class Buildah:
    def __init__(self, folder):
        self.folder = folder
        self.command = ["buildah", "--root", folder / "store", "--runroot", folder / "run"]
        self.command += ["--storage-driver=vfs"]
        self.policy = f"--signature-policy={folder / 'policy.json'}"
        self.env = {
            "PATH": os.environ["PATH"],
            "BUILDAH_ISOLATION": "chroot",
            "CONTAINERS_CONF": str(folder / "containers.conf"),
        }

    def configure(self):
        helpers = Path(shutil.which("buildah")).resolve().parents[1] / "lib" / "podman"
        settings = f'[engine]\nhelper_binaries_dir = ["{helpers}"]\n'
        (self.folder / "containers.conf").write_text(settings)
        # The only images here are the two that this check builds.
        (self.folder / "policy.json").write_text(
            '{"default": [{"type": "insecureAcceptAnything"}]}'
        )

    def __call__(self, *arguments):
        return output(*self.command, *arguments, env=self.env).strip()


def build(buildah):
    buildah.configure()
    root = buildah.folder / "root"
    output("debootstrap", "--variant=minbase", "bookworm", root)
    # Like this machine, the build may reach packages through a mirror with its own authority.
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", root / "etc" / "build-authorities.crt")
    base = buildah("from", buildah.policy, "scratch")
    buildah("add", "--quiet", base, root, "/")
    buildah("config", "--env=PIP_CERT=/etc/build-authorities.crt", base)
    buildah("commit", buildah.policy, "--quiet", "--rm", base, "localhost/base")
    options = ["--pull-never", "--build-arg=BASE=localhost/base", "--tag", IMAGE, *LIMITS]
    buildah("build", buildah.policy, *options, "--file", DEPLOY / "Dockerfile", DEPLOY.parent)


def container_command(buildah, objects, service, more_env):
    """What kubelet would do with the pod: its user, variables, volumes and arguments."""
    pod = pod_of(objects, service)
    (container,) = pod["containers"]
    user = pod["securityContext"]["runAsUser"]
    image = json.loads(buildah("inspect", "--type=image", IMAGE))["OCIv1"]["config"]
    assert image["User"] == f"{user}:{user}"
    env = environment_of(container, objects) | more_env
    options = [f"--env={name}={value}" for name, value in env.items()]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    for mount in container["volumeMounts"]:
        folder = buildah.folder / service / mount["name"]
        folder.mkdir(parents=True)
        os.chown(folder, user, user)
        if secret := volumes[mount["name"]].get("secret"):
            data = find(objects, "Secret", secret["secretName"])["stringData"]
            for item in secret["items"]:
                (folder / item["path"]).write_text(data[item["key"]])
        options.append(f"--volume={folder}:{mount['mountPath']}")
    options.append(f"--volume={buildah.folder / 'hosts'}:/etc/hosts")
    name = buildah("from", buildah.policy, "--pull-never", *LIMITS, IMAGE)
    return [*buildah.command, "run", *options, name, "--", *image["Entrypoint"], *container["args"]]


def run_the_pair(buildah):
    """Runs in a network namespace of its own, where there is only loopback."""
    output("ip", "link", "set", "lo", "up")
    (buildah.folder / "hosts").write_text(HOSTS)
    objects = render("dev") + new_secrets()
    url = make_url(find(objects, "Secret", "runtally-database")["stringData"]["executor-url"])
    with ExitStack() as stack:
        models = stack.enter_context(ModelServer())
        postgres = stack.enter_context(Postgres(port=5432, password=url.password))
        postgres.execute(f"CREATE DATABASE {url.database}")
        client_env = scrubbed_environment(buildah.folder, models.url)
        # Stands in for the optional Secret with the provider keys.
        providers = {
            name: value
            for name, value in client_env.items()
            if name.startswith(("ANTHROPIC_", "CLAUDE_", "DISABLE_", "OPENAI_"))
        }
        servers = []
        for service, more_env in (("accounting", {}), ("executor", providers)):
            command = container_command(buildah, objects, service, more_env)
            servers.append(stack.enter_context(ServerProcess(command, buildah.env)))
            servers[-1].status_address = servers[-1].status_address.replace("0.0.0.0", "127.0.0.1")
            wait_until(lambda: servers[-1].get("/readyz")[0] == 200, what="readiness")
        client_env |= {
            "RUNTALLY_EXECUTOR": "127.0.0.1:50051",
            "RUNTALLY_ACCOUNTING": "127.0.0.1:50052",
            "RUNTALLY_TOKEN": find(objects, "Secret", "runtally-tokens")["stringData"]["operator"],
        }
        project = buildah.folder / "project"
        project.mkdir()
        (project / "check.yaml").write_text(WORKFLOW)
        run = json.loads(
            output(
                "runtally", "run", "check.yaml", "--empty", "--json", cwd=project, env=client_env
            )
        )
        usage = run["metadata"]["usage"]
        assert run["nodes"]["who"]["output"] == "10001 no-url no-token", run
        assert run["nodes"]["committed"]["output"] == "made", run
        assert (usage["input_tokens"], usage["output_tokens"], usage["cost_usd"]) == (
            100,
            12,
            "0.00051",
        )
        assert usage["complete"] and models.billed() == (60, 8)
        for server in reversed(servers):
            processes = psutil.Process(server.process.pid).children(recursive=True)
            (init,) = [process for process in processes if process.name() == "tini"]
            init.terminate()
            assert server.process.wait(60) == 0, server.log_text()
    print("The pair ran a workflow from the image, and stopped on SIGTERM:", usage)


def main():
    if missing := [
        name for name in ("buildah", "debootstrap", "kubectl") if not shutil.which(name)
    ]:
        sys.exit(f"put {' and '.join(missing)} on PATH; Debian and conda-forge have them")
    if sys.argv[1:]:
        run_the_pair(Buildah(Path(sys.argv[1])))
        return
    with tempfile.TemporaryDirectory(prefix="runtally-image-") as folder:
        build(Buildah(Path(folder)))
        # When the first process of a PID namespace ends, all the others end with it.
        isolated = ["unshare", "--net", "--pid", "--fork", "--mount-proc"]
        subprocess.run([*isolated, sys.executable, "-m", __spec__.name, folder], check=True)


if __name__ == "__main__":
    main()
