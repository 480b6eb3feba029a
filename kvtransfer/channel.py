"""A one-way pipe for tensors between two ranks of two workers: NCCL between GPUs, Gloo between CPUs.

Each is a process group of two with no default world, so one worker's death breaks only its own.
"""

import hmac
import os
import socket
import threading
import time
from datetime import timedelta
from functools import partial
from typing import Any

import psutil
import torch
import torch.distributed as dist

from kvtransfer.protocol import Connect

CONNECT_TIMEOUT_S = 60.0
NCCL_COMMUNICATOR_BYTES = 100 << 20  # Taken at first use, when the KV pool already exists.

_SENDER, _RECEIVER = 0, 1
# Gloo would match different tags out of order, and so hide mistakes that NCCL, with none, shows.
_TAG = 0


def prepare_process(shares_gpu: bool) -> None:
    """Call it before CUDA is first used."""
    # Streams that share a hardware queue wait for each other, and a step must not wait for a peer.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if shares_gpu:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"


def open_rendezvous(host: str) -> dist.TCPStore:
    """The store at which senders find this worker. Left to bind itself, it listens everywhere."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class Channel:
    """Used from one thread. `cut` may be set from any."""

    def __init__(
        self,
        order: Connect,
        lane: int,
        host: str,
        device: torch.device,
        cut: threading.Event,
        piece_timeout_s: float,
    ) -> None:
        self._order, self._device, self._cut, self._piece_timeout_s = order, device, cut, piece_timeout_s
        self._name = f"link-{order.link_id}-{lane}"
        timeout = timedelta(seconds=CONNECT_TIMEOUT_S)
        client = dist.TCPStore(order.rendezvous_host, order.rendezvous_port, timeout=timeout)
        store = dist.PrefixStore(self._name, client)
        rank = _SENDER if order.sending else _RECEIVER
        self._group = (partial(nccl_group, for_link=True) if device.type == "cuda" else gloo_group)(
            store, rank, 2, host, timeout
        )

    def greet(self, secret: str) -> None:
        """Each end shows that it has the cluster's secret, by a proof that fits no other link or end."""
        for from_sender in (True, False):
            proof = hmac.digest(secret.encode(), f"{self._name} {from_sender}".encode(), "sha256")
            mine = from_sender == self._order.sending
            said = torch.tensor(list(proof if mine else bytes(len(proof))), dtype=torch.uint8).to(
                self._device
            )
            self._move(said, mine, CONNECT_TIMEOUT_S)
            if not hmac.compare_digest(bytes(said.tolist()), proof):
                raise ConnectionError("the peer is not a worker of this cluster")

    def move(self, tensor: torch.Tensor) -> None:
        """Sends or fills a contiguous tensor. Raises if the peer is gone or late."""
        self._move(tensor, self._order.sending, self._piece_timeout_s)

    def close(self) -> None:
        self._group.abort()

    def _move(self, tensor: torch.Tensor, sending: bool, timeout_s: float) -> None:
        peer = _RECEIVER if self._order.sending else _SENDER
        work = (self._group.send if sending else self._group.recv)([tensor], peer, _TAG)
        if self._device.type != "cuda":
            work.wait(timedelta(seconds=timeout_s))  # Gloo reports completion only through this.
            return
        # NCCL's wait only orders streams, and a kernel whose peer has died spins until it is aborted.
        deadline = time.monotonic() + timeout_s
        while not work.is_completed():
            if self._cut.wait(0.0002) or time.monotonic() > deadline:
                raise TimeoutError("the peer did not answer")
        work.wait()


def interface_of(host: str) -> str | None:
    named = psutil.net_if_addrs().items()
    return next((name for name, addresses in named if any(each.address == host for each in addresses)), None)


def gloo_group(store: dist.Store, rank: int, size: int, host: str, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [gloo.create_device(hostname=host)], 1, timeout
    return gloo(store, rank, size, options)


def nccl_group(
    store: dist.Store, rank: int, size: int, host: str, timeout: timedelta, for_link: bool = False
) -> Any:
    # By default torch ends this process when the peer dies.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
    os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
    os.environ.setdefault("TORCH_NCCL_NONBLOCKING_TIMEOUT", str(int(CONNECT_TIMEOUT_S)))
    if interface := interface_of(host):  # Left to itself, NCCL may pick one that peers cannot reach.
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=for_link)
    options._timeout = timeout
    if for_link:
        # Few enough multiprocessors that every link's kernel can run beside the others and the step.
        options.config.blocking, options.config.min_ctas, options.config.max_ctas = 0, 1, 8
    return dist.ProcessGroupNCCL(store, rank, size, options)
