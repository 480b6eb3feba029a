"""Renders the Helm chart, and runs its pods as a kubelet would, but for the container image."""

import base64
import os
import shlex
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

from tests.support.namespaces import Host
from tests.support.needs import find_program
from tests.support.server import wait_until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
EXAMPLES = sorted(CHART.glob("values-*.yaml"))


def helm(*arguments, values=None, check=True):
    given = [] if values is None else ["--values", "-"]
    command = [find_program("helm"), *map(str, arguments), *given]
    done = subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return done.stdout if check else done.stderr


def render(values=None, *arguments, release="demo"):
    """By kind and name."""
    documents = yaml.safe_load_all(helm("template", release, CHART, *arguments, values=values or {}))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents if each}


def pod_templates(manifests):
    """By component."""
    found = []
    for (kind, _), each in manifests.items():
        if kind == "RayCluster":
            found += [
                group["template"]
                for group in (each["spec"]["headGroupSpec"], *each["spec"]["workerGroupSpecs"])
            ]
        elif kind in ("Deployment", "Pod"):
            found.append(each["spec"].get("template", each))
    return {each["metadata"]["labels"]["twinpool/component"]: each for each in found}


class Pod(Host):
    def __init__(self, manifests, component, number, folder, hosts, **environment):
        super().__init__(number)
        self._manifests, self._spec = manifests, pod_templates(manifests)[component]["spec"]
        (self._container,), self._log = self._spec["containers"], folder / f"{number}.log"
        (hosts_file := folder / f"{number}.hosts").write_text(
            "".join(
                f"{address} {name}\n"
                for name, address in {
                    "localhost": "127.0.0.1",
                    os.uname().nodename: self.address,
                    **hosts,
                }.items()
            )
        )
        self.run(f"mount --bind {hosts_file} /etc/hosts && mount -t tmpfs none /srv")
        for mount in self._container.get("volumeMounts", ()):
            self._mount(
                mount["mountPath"],
                next(each for each in self._spec["volumes"] if each["name"] == mount["name"]),
            )
        self._environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"} | environment
        self._environment |= {each["name"]: self._value(each) for each in self._container["env"]}
        with self._log.open("ab") as log:
            command = self.command(
                "prlimit", "--nofile=1024:", *self._container["command"]
            )  # As containerd 2.
            self.process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def start_autoscaler(self, cluster, api_server):
        """The container that KubeRay adds to a head. It has the pod's network, and only its own mounts."""
        options = cluster["spec"]["autoscalerOptions"]
        mounts = [each for each in self._container["volumeMounts"] if each not in options["volumeMounts"]]
        account = "/run/secrets/kubernetes.io/serviceaccount"
        script = [
            *(f"umount {each['mountPath']}" for each in mounts),
            f"mount -t tmpfs none /run && mkdir -p {account} && cp {api_server}/token {account}",
            f"cp {api_server}/apiserver.crt {account}/ca.crt",
            f"exec ray kuberay-autoscaler --cluster-name {cluster['metadata']['name']}"
            " --cluster-namespace default",
        ]
        environment = {each["name"]: self._value(each) for each in options["env"]} | {
            "PATH": self._environment["PATH"],
            "KUBERNETES_SERVICE_HOST": "10.77.0.1",
            "KUBERNETES_SERVICE_PORT_HTTPS": "6443",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        with self._log.open("ab") as log:
            command = self.command("unshare", "--mount", "sh", "-ec", "\n".join(script))
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def file_limits(self):
        """The soft limit on open files of each of its Ray nodes."""
        network = os.readlink(f"/proc/{self.process.pid}/ns/net")  # `ray start` leaves no child behind.
        limits = []
        for process in psutil.process_iter(["name"]):
            with suppress(OSError, psutil.Error):  # Another test's may be ending.
                if process.info["name"] == "raylet" and os.readlink(f"/proc/{process.pid}/ns/net") == network:
                    limits.append(process.rlimit(psutil.RLIMIT_NOFILE)[0])
        return limits

    def start(self, *command):
        """As `kubectl exec` does."""
        return subprocess.Popen(self.command(*command), env=self._environment)

    def start_pre_stop(self):
        return self.start(*self._container["lifecycle"]["preStop"]["exec"]["command"])

    def passes(self, probe):
        asked = self._container[probe].get("httpGet") or self._container[probe]["tcpSocket"]
        named = {each["name"]: each["containerPort"] for each in self._container.get("ports", ())}
        port, timeout_s = (
            named.get(asked["port"], asked["port"]),
            self._container[probe].get("timeoutSeconds", 1),
        )
        with suppress(OSError):
            if "path" in asked:
                urllib.request.urlopen(
                    f"http://{self.address}:{port}{asked['path']}", timeout=timeout_s
                ).close()
            else:
                socket.create_connection((self.address, port), timeout_s).close()
            return True
        assert self.process.poll() is None, self.log
        return False

    def wait_until_ready(self):
        wait_until(lambda: all(map(self.passes, ("startupProbe", "readinessProbe", "livenessProbe"))), 200)

    def delete(self):
        """Its hook, then SIGTERM. Returns the exit status, which has to come within the grace period."""
        grace_s = self._spec["terminationGracePeriodSeconds"]
        assert "lifecycle" not in self._container or self.start_pre_stop().wait(grace_s) == 0
        (main,) = psutil.Process(self.process.pid).children()
        main.terminate()
        status = self.process.wait(grace_s)
        self.close()
        return status

    def close(self):
        if not self._keeper.returncode:
            super().close()
            self.process.wait()
            print(f"--- {self.address}\n{self.log}")

    def _mount(self, path, volume):
        source = f"--bind {volume['hostPath']['path']}" if "hostPath" in volume else "-t tmpfs none"
        self.run(f"mkdir -p {path} && mount {source} {path}")
        if config := volume.get("configMap"):
            for name, text in self._manifests["ConfigMap", config["name"]]["data"].items():
                self.run(f"printf %s {shlex.quote(text)} > {path}/{name}")

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return base64.b64decode(self._manifests["Secret", name]["data"][key]).decode()
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self.address
        return variable["value"]
