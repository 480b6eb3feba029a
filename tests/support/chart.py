"""Renders the Helm chart, and runs its pods as a kubelet would, but for the container image."""

import base64
import os
import shlex
import shutil
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.support.namespaces import Host
from tests.support.server import wait_until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm"
EXAMPLES = sorted(CHART.glob("values-*.yaml"))


def needs(present, what):
    """Skips a test, except in CI, which has everything."""
    return pytest.mark.skipif(not present and not os.environ.get("CI"), reason=f"needs {what}")


def needs_programs(*names):
    return needs(all(map(shutil.which, names)), ", ".join(names))


def helm(*arguments, values=None, check=True):
    given = [] if values is None else ["--values", "-"]
    command = ["helm", *map(str, arguments), *given]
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
    def __init__(self, manifests, component, number, folder, hosts):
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
        self._environment = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        self._environment |= {each["name"]: self._value(each) for each in self._container["env"]}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                self.command(*self._container["command"]), env=self._environment, stdout=log, stderr=log
            )

    @property
    def log(self):
        return self._log.read_text()

    def passes(self, probe):
        get = self._container[probe]["httpGet"]
        port = {each["name"]: each["containerPort"] for each in self._container.get("ports", ())}.get(
            get["port"], get["port"]
        )
        with (
            suppress(OSError),
            urllib.request.urlopen(
                f"http://{self.address}:{port}{get['path']}", timeout=self._container[probe]["timeoutSeconds"]
            ),
        ):
            return True
        assert self.process.poll() is None, self.log
        return False

    def wait_until_ready(self):
        wait_until(lambda: all(map(self.passes, ("startupProbe", "readinessProbe", "livenessProbe"))), 200)

    def delete(self):
        """Its hook, then SIGTERM. Returns the exit status, which has to come within the grace period."""
        grace_s = self._spec["terminationGracePeriodSeconds"]
        hook = self._container["lifecycle"]["preStop"]["exec"]["command"]
        subprocess.run(self.command(*hook), env=self._environment, check=True, timeout=grace_s)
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
