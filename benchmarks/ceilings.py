"""What a device's memory and arithmetic can do, and the least that a model asks of them."""

import statistics
import time
from collections.abc import Callable

import torch

from engine.models.spec import ModelSpec

CPU = torch.device("cpu")


def _rate(amount: float, work: Callable[[], object], device: torch.device) -> float:
    times, repeats = [], 10 if device.type == "cuda" else 1
    for _ in range(8):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / repeats)
    time.sleep(0.3)  # Lets one library's threads stop spinning before the other's start.
    return amount / statistics.median(times[1:])


def memory_bytes_per_s(device: torch.device = CPU, size: int = 1 << 30) -> float:
    """The best way to read far more than any cache holds."""
    matrix, vector = torch.ones(size // 4 // 4096, 4096, device=device), torch.ones(4096, device=device)
    ways: list[Callable[[], object]] = [matrix.sum, lambda: matrix @ vector]
    if device.type == "cpu":
        ways.append(lambda: matrix.numpy() @ vector.numpy())
    return max(_rate(matrix.nbytes, way, device) for way in ways)


def flop_per_s(device: torch.device = CPU, dtype: torch.dtype = torch.float32, side: int = 2048) -> float:
    """A square product of random values, on a CPU by the better of torch and NumPy."""
    a, b = torch.randn(2, side, side, device=device).to(dtype)
    ways: list[Callable[[], object]] = [lambda: a @ b]
    if device.type == "cpu":
        ways.append(lambda: a.numpy() @ b.numpy())
    return max(_rate(2 * side**3, way, device) for way in ways)


def weight_bytes(spec: ModelSpec) -> float:
    """What a decode step reads of 16-bit weights: the layers, its experts and the output layer, once."""
    return 2 * (spec.layer_weights(tokens=1) + spec.vocab_size * spec.hidden_size)


def prefill_flop(spec: ModelSpec, tokens: int) -> float:
    """The layers' products, and the causal half of attention."""
    return tokens * (2 * spec.layer_weights(tokens=1) + 2 * spec.layers * spec.heads * spec.head_dim * tokens)


if __name__ == "__main__":
    print(f"{memory_bytes_per_s() / 1e9:.1f} GB/s, {flop_per_s() / 1e9:.0f} GFLOP/s")
