"""Hosts on a private network, as Linux namespaces on a bridge that leads nowhere else."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager

import psutil

from tests.support.server import wait_until

_CLONE_NEWNET = 0x40000000
_SPACES = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def can_make_namespaces():
    """Root in a container may have some kinds of namespace and lack others, or lack the kernel's bridge."""
    trial = "ip link add br0 type bridge && ip link add type veth && bridge link && nsenter -V"
    command = f"unshare {' '.join(_SPACES)} sh -c '{trial}'"
    return os.geteuid() == 0 and subprocess.run(command, shell=True, capture_output=True).returncode == 0


def ip(command):
    subprocess.run(command, shell=True, check=True)


@contextmanager
def private_network():
    """Moves this thread, and all that it starts, to 10.77.0.1 on a new bridge."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home, ExitStack() as stack:
        assert libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        stack.callback(libc.setns, home.fileno(), _CLONE_NEWNET)
        # Left to itself, a bridge changes its MAC address as ports come and go, which cuts pods off from it.
        ip("ip link set lo up && ip link add br0 up address 02:00:00:00:00:01 type bridge")
        ip("ip address add 10.77.0.1/24 dev br0")
        yield


class Host:
    """A network, mount and process namespace, as a pod has. Make it inside `private_network`."""

    def __init__(self, number):
        self.address, self.port = f"10.77.0.{number}", f"port{number}"
        self._keeper = subprocess.Popen(
            ["unshare", *_SPACES, "sh", "-c", "echo; exec sleep infinity"], stdout=subprocess.PIPE
        )
        self._keeper.stdout.readline()
        (self._first,) = wait_until(psutil.Process(self._keeper.pid).children)
        ip(f"ip link add {self.port} up master br0 type veth peer eth0 netns {self._first.pid}")
        self.run(f"ip link set lo up && ip link set eth0 up && ip address add {self.address}/24 dev eth0")

    def command(self, *arguments):
        return ["nsenter", f"--target={self._first.pid}", "--net", "--mount", "--pid", *arguments]

    def run(self, script):
        return subprocess.run(
            self.command("sh", "-ec", script), check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    def received_bytes(self):
        (row,) = [line for line in self.run("cat /proc/net/dev").splitlines() if "eth0:" in line]
        return int(row.split(":")[1].split()[0])

    def isolate(self, isolated=True):
        """Isolated hosts cannot reach each other, and still reach the rest."""
        ip(f"bridge link set dev {self.port} isolated {'on' if isolated else 'off'}")

    def close(self):
        """Ends every process in it."""
        self._keeper.kill()
        self._keeper.communicate()
