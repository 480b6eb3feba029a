"""What this machine's memory and arithmetic can do, by the better of torch and NumPy."""

import statistics
import time
from collections.abc import Callable

import torch


def _rate(amount: float, work: Callable[[], object]) -> float:
    work()
    times = []
    for _ in range(7):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    time.sleep(0.3)  # Lets one library's threads stop spinning before the other's start.
    return amount / statistics.median(times)


def memory_bytes_per_s() -> float:
    """Reads 1 GiB, far more than any cache holds."""
    matrix, vector = torch.ones(65536, 4096), torch.ones(4096)
    ways = (matrix.sum, lambda: matrix @ vector, lambda: matrix.numpy() @ vector.numpy())
    return max(_rate(matrix.nbytes, way) for way in ways)


def float32_flop_per_s() -> float:
    a, b = torch.randn(2048, 2048), torch.randn(2048, 2048)
    return max(_rate(2 * 2048**3, way) for way in (lambda: a @ b, lambda: a.numpy() @ b.numpy()))


if __name__ == "__main__":
    print(f"{memory_bytes_per_s() / 1e9:.1f} GB/s, {float32_flop_per_s() / 1e9:.0f} GFLOP/s")
