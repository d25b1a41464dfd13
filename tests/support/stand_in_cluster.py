"""Stands in for the Kubernetes API, the Job controller and the kubelet. A pod is a real process.

`make check-cluster` tries the same code on a real cluster, with real mounts and isolation.
"""

import json
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.cli import RUNTALLY
from tests.support.models import scrubbed_environment

TEMPLATE = {
    "spec": {
        "containers": [
            {
                "name": "nodes",
                "image": "runtally",
                "envFrom": [{"secretRef": {"name": "providers.team", "optional": True}}],
                "resources": {"requests": {"cpu": "1", "memory": "1Gi"}},
            }
        ],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "workspaces"}}],
    }
}
# Its pod is never scheduled.
HUGE = "9Ti"


class StandInCluster(ThreadingHTTPServer):
    def __init__(self, folder, model_url):
        super().__init__(("127.0.0.1", 0), _Handler)
        self._folder, self._model_url = folder, model_url
        # By name. `jobs` holds those that exist now, and the others all that there ever were.
        self.jobs, self.created, self.secrets, self.processes = {}, {}, {}, {}
        self._deleted_pods = set()
        self.kubeconfig = folder / "kubeconfig"
        cluster = {"server": f"http://127.0.0.1:{self.server_port}"}
        config = {
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_error):
        self.shutdown()
        self.server_close()
        for process in self.processes.values():
            process.kill()
            process.wait()

    def only_job(self):
        (name,) = self.jobs
        return name

    def evict(self, name, how=signal.SIGTERM):
        self._deleted_pods.add(name)
        self.processes[name].send_signal(how)

    def answer(self, method, kind, name, selector, body):
        match method, kind:
            case "GET", "podtemplates":
                return {"template": TEMPLATE}
            case "POST", "jobs":
                body["metadata"]["uid"] = name = body["metadata"]["name"]
                self.jobs[name] = self.created[name] = body
                return body
            case "POST", "secrets":
                self.secrets[body["metadata"]["name"]] = body["stringData"]
                self._start(body["metadata"]["ownerReferences"][0]["uid"])
                return body
            case "DELETE", "jobs":
                if self.jobs.pop(name, None) and name in self.processes:
                    self.evict(name)
                return {}
        names = [each for each in list(self.jobs) if selector in ("", each)]
        items = {"jobs": self.created.get, "pods": self._pod}.get(kind)
        return {"metadata": {}, "items": [*map(items, names)] if items else []}

    def _container(self, name):
        return self.created[name]["spec"]["template"]["spec"]["containers"][0]

    def _start(self, name):
        container = self._container(name)
        if container["resources"]["requests"]["memory"] == HUGE:
            return
        # As in a pod, its HOME is new, so a session can come only from the volume.
        env = scrubbed_environment(self._folder / name, self._model_url)
        for source in container["envFrom"]:
            env |= self.secrets.get(source["secretRef"]["name"], {})
        for variable in container["env"]:
            secret = variable["valueFrom"]["secretKeyRef"]
            env[variable["name"]] = self.secrets[secret["name"]][secret["key"]]
        command = [*RUNTALLY, *container["args"]]
        self.processes[name] = subprocess.Popen(command, env=env, start_new_session=True)

    def _pod(self, name):
        pod = {"metadata": {"name": name}, "spec": self.created[name]["spec"]["template"]["spec"]}
        if name in self._deleted_pods:
            pod["metadata"]["deletionTimestamp"] = "2027-01-01T00:00:00Z"
        if name not in self.processes:
            why = {"reason": "Unschedulable", "message": "1 Insufficient memory."}
            status = {"conditions": [{"type": "PodScheduled", "status": "False", **why}]}
        elif (exit_status := self.processes[name].poll()) is None:
            status = {"phase": "Running"}
        else:
            reason = "OOMKilled" if exit_status == -signal.SIGKILL else "Completed"
            state = {"terminated": {"exitCode": exit_status, "reason": reason}}
            required = {"image": "", "imageID": "", "ready": False, "restartCount": 0}
            status = {"containerStatuses": [{"name": "nodes", "state": state, **required}]}
        return pod | {"status": status}


class _Handler(BaseHTTPRequestHandler):
    def _handle(self):
        url = urlsplit(self.path)
        kind, _, name = url.path.partition("/namespaces/default/")[2].partition("/")
        selector = parse_qs(url.query).get("labelSelector", [""])[0].partition("=")[2]
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        found = self.server.answer(self.command, kind, name, selector, json.loads(body or "{}"))
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(found).encode())

    do_GET = do_POST = do_DELETE = _handle

    def log_message(self, *_):
        pass
