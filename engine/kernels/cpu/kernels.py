"""The kernel interface over the compiled CPU code. Arithmetic is float32 for every dtype."""

# torch comes first so that Numba finds its OpenMP runtime loaded, and the two share one thread pool.
import torch  # isort: skip

import numba
import numpy as np

from engine import host
from engine.batch import Batch
from engine.kernels.cpu import attention, matmul, simd
from engine.kernels.cpu.norm import rms_norm
from engine.kernels.cpu.simd import Array
from engine.kernels.interface import Attention, AttentionLayer, Norm, Projection
from engine.kv_cache import KVCache

_ARENA_BYTES = 64 << 20
_NO_BIAS = np.empty(0, np.float32)
_NO_HEAD_NORMS = np.empty((0, 0), np.float32)
_NO_WINDOW = 1 << 30


class CpuKernels:
    """Use it from the thread that made it: Numba keeps a thread count for each calling thread."""

    device = torch.device("cpu")
    activation_dtype = torch.float32

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        self._dtype = dtype
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        self._arena = host.allocate(0)

    def embeddings(self, weight: torch.Tensor) -> torch.Tensor:
        return self._stored(weight).clone()

    def projection(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        norm: Norm | None = None,
        gated: bool = False,
    ) -> Projection:
        panels = self._keep(matmul.pack(_bits(self._stored(weight)), gated))
        outputs = len(weight) // 2 if gated else len(weight)
        ending, threads = matmul.GATE if gated else matmul.STORE, self._threads
        biases = _NO_BIAS if bias is None else matmul.pack(_bits(bias.float()[:, None]), gated).ravel()
        scales, eps = (norm.weight.float().numpy().copy(), norm.eps) if norm else (None, 0.0)

        def project(x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
            rows = x.numpy()
            if scales is not None:
                x = torch.empty_like(x)
                raw, rows = rows, x.numpy()
                rms_norm(raw, scales, eps, rows)
            if add_to is not None and not gated:
                matmul.matmul(rows, panels, biases, add_to.numpy(), matmul.ADD, threads)
                return add_to
            out = torch.empty(len(rows), outputs)
            matmul.matmul(rows, panels, biases, out.numpy(), ending, threads)
            return out if add_to is None else add_to.add_(out)

        return project

    def attention(self, batch: Batch, rope: torch.Tensor, cache: KVCache) -> Attention:
        step = (rope.numpy(), batch.slots.numpy(), batch.block_tables.numpy())
        tasks = attention.split_into_tasks(batch.chunks)
        keys, values = _bits(cache.keys), _bits(cache.values)
        kv_width = 2 * keys.shape[2] * keys.shape[3]

        def attend(qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
            head_norms, eps = _NO_HEAD_NORMS, 0.0
            if layer.query_norm and layer.key_norm:
                weights = torch.stack((layer.query_norm.weight, layer.key_norm.weight))
                head_norms, eps = weights.float().numpy(), layer.query_norm.eps
            rows = qkv.numpy()
            out = torch.empty(len(rows), rows.shape[1] - kv_width)
            attention.attention(
                rows, *step, tasks, keys[layer.index], values[layer.index],
                head_norms, eps, layer.window or _NO_WINDOW, out.numpy(), self._threads,
            )  # fmt: skip
            return out

        return attend

    def _stored(self, weight: torch.Tensor) -> torch.Tensor:
        # Widening 16-bit weights in registers is exact, so float32 leaves them as they are.
        return weight if self._dtype == torch.float32 else weight.to(self._dtype)

    def _keep(self, panels: Array) -> Array:
        """Lays small weights end to end in large allocations, which get huge pages."""
        if panels.nbytes >= _ARENA_BYTES // 8:
            memory = host.allocate(panels.nbytes)
        else:
            if panels.nbytes > len(self._arena):
                self._arena = host.allocate(_ARENA_BYTES)
            memory, self._arena = np.split(self._arena, [panels.nbytes])
        kept = memory.view(panels.dtype).reshape(panels.shape)
        kept[:] = panels
        return kept


def _bits(tensor: torch.Tensor) -> Array:
    """The tensor's memory as an array, with 16-bit formats spelt as `simd` expects them."""
    if tensor.dtype == torch.float32:
        return tensor.numpy()
    spelling = simd.BFLOAT16 if tensor.dtype == torch.bfloat16 else simd.FLOAT16
    return tensor.view(torch.int16).numpy().view(spelling)
