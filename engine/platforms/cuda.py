"""NVIDIA GPUs: CUDA graphs, NCCL, and the reasons why torch may not see a GPU."""

import ctypes
import os
import socket
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from engine.platforms.accelerators import CUDA
from engine.platforms.asynchronous import AcceleratorPlatform, is_device_uuid
from engine.platforms.host import count_device_files, interface_of
from engine.platforms.interface import DeviceProblem, Graph

_FIRST_DRIVER = {12: 525, 13: 580}  # By CUDA's major version.
_NCCL_DEFAULTS = {
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "60",  # Seconds, as long as a link may take to connect.
    # After an error torch's watchdog would sleep for a minute to let a debug dump be written, and a group
    # cannot be destroyed until it wakes.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_FR_BUFFER_SIZE": "0",
}


class _CudaGraph:
    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._graph = torch.cuda.CUDAGraph()

    def capture_begin(self) -> None:
        # Other threads, such as NCCL's watchdog, go on calling CUDA during a capture.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def capture_end(self) -> None:
        self._graph.capture_end()

    def replay(self) -> None:
        self._graph.replay()


def pose_as_own_host() -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    os.environ["NCCL_HOSTID"] = f"{socket.gethostname()}-{os.getpid()}"


def nccl_version() -> str:
    return ".".join(map(str, torch.cuda.nccl.version()))


class CudaPlatform(AcceleratorPlatform):
    accelerator = CUDA
    status_command = "nvidia-smi"
    link_remedy = "run again with NCCL_DEBUG=INFO; if it then works with NCCL_P2P_DISABLE=1, turn off PCI ACS"
    supports_graphs = True

    @classmethod
    def is_built(cls) -> bool:
        return bool(torch.version.cuda)

    @classmethod
    def present_count(cls) -> int:
        # Kubernetes's device plugin assigns GPUs by UUID, and only NVIDIA's container runtime then adds their
        # files. A value of `all` shows nothing: CUDA's base images set it whether or not there is a GPU.
        assigned = filter(is_device_uuid, os.environ.get("NVIDIA_VISIBLE_DEVICES", "").split(","))
        return count_device_files("nvidia[0-9]*") or len(list(assigned))

    @classmethod
    def prepare_process(cls, *, shares_device: bool, has_links: bool) -> None:
        # Streams that share a hardware queue wait for each other, and a step must not wait for a peer.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
        if has_links:
            # By default a kernel is loaded at its first launch, which waits for all running kernels, NCCL's
            # too. No warm-up can reach every kernel that cuBLAS and torch may choose for some batch size.
            os.environ.setdefault("CUDA_MODULE_LOADING", "EAGER")
        if shares_device:
            pose_as_own_host()

    @classmethod
    def installation_problem(cls) -> DeviceProblem | None:
        if not torch.version.cuda:
            return DeviceProblem(
                f"torch {torch.__version__} is a build without CUDA", "install a CUDA build of torch"
            )
        try:
            driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            remedy = "install it, give the container its GPUs, or add its folder to LD_LIBRARY_PATH"
            return DeviceProblem("the NVIDIA driver's libcuda.so.1 is not on the loader's path", remedy)
        needed = int(torch.version.cuda.split(".")[0])
        version = ctypes.c_int()
        driver.cuDriverGetVersion(ctypes.byref(version))
        major, minor = divmod(version.value // 10, 100)
        if major < needed:
            return DeviceProblem(
                f"the NVIDIA driver is for CUDA {major}.{minor}, and torch needs CUDA {needed}",
                f"install driver {_FIRST_DRIVER.get(needed, f'for CUDA {needed}')} or later, "
                f"or a build of torch for CUDA {major}",
            )
        return None

    def versions(self) -> list[str]:
        return [f"CUDA {torch.version.cuda}", f"NCCL {nccl_version()}"]

    def graph_pool(self) -> object:
        return torch.cuda.graph_pool_handle()

    def new_graph(self, pool: object) -> Graph:
        return _CudaGraph(pool)

    def process_group(
        self, store: dist.Store, rank: int, size: int, host: str, timeout: timedelta, for_link: bool = False
    ) -> Any:
        # By default torch ends this process when the peer dies.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        for name, value in _NCCL_DEFAULTS.items():
            os.environ.setdefault(name, value)
        if interface := interface_of(host):  # Left to itself, NCCL may pick one that peers cannot reach.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=for_link)
        options._timeout = timeout
        if for_link:
            options.config.blocking = 0
            # Few enough multiprocessors that the link's kernel can run beside the step's and its collectives.
            options.config.min_ctas = 1
            options.config.max_ctas = 8
        return dist.ProcessGroupNCCL(store, rank, size, options)
