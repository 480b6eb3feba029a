"""The kernel interface over the compiled CPU code. Arithmetic is float32 for every dtype."""

# torch comes first so that Numba finds its OpenMP runtime loaded, and the two share one thread pool.
import torch  # isort: skip

from collections.abc import Sequence

import numba
import numpy as np

from engine import host
from engine.batch import Batch
from engine.kernels.cpu import attention, matmul, simd
from engine.kernels.cpu.graph import Call, Graph
from engine.kernels.cpu.simd import Array
from engine.kernels.cpu.tiles import PANEL_WIDTH
from engine.kernels.interface import AttentionLayer, Layer, Norm, Projection
from engine.kernels.reference import ReferenceKernels
from engine.kv_cache import KVCache

_ARENA_BYTES = 64 << 20
_SLAB_ROWS = 1024  # Whole groups of panels, of either width.
_GRAPH_ROWS = 4  # In larger steps Python's share is small, and a graph's own memory is not.
_NOTHING = np.empty(0, np.float32)
_NO_HEAD_NORMS = np.empty((0, 0), np.float32)
_NO_WINDOW = 1 << 30


class CpuKernels(ReferenceKernels):
    """Use it from the thread that made it: Numba keeps a thread count for each calling thread."""

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._dtype = dtype
        self._threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._threads)
        self._arena = host.allocate(0)
        self._weight_types: set[torch.dtype] = set()
        self._graphs: dict[tuple[object, ...], Graph] = {}
        self._recording: list[tuple[bool, Call]] | None = None

    def embeddings(self, weight: torch.Tensor) -> torch.Tensor:
        return self._stored(weight).clone()

    def projection(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        norm: Norm | None = None,
        gated: bool = False,
    ) -> Projection:
        weight = self._stored(weight)
        self._weight_types.add(weight.dtype)
        panels = self._packed(weight, gated)
        outputs = len(weight) // 2 if gated else len(weight)
        biases = _NOTHING if bias is None else matmul.pack(_bits(bias.float()[:, None]), gated).ravel()
        scales, eps = (norm.weight.float().numpy().copy(), float(norm.eps)) if norm else (_NOTHING, 0.0)

        def project(x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
            normed = torch.empty_like(x) if scales.size else x
            out = torch.empty(len(x), outputs) if add_to is None else add_to
            ending = matmul.GATE if gated else matmul.STORE if add_to is None else matmul.ADD
            call = (
                x.numpy(),
                scales,
                eps,
                normed.numpy(),
                panels,
                biases,
                out.numpy(),
                ending,
                self._threads,
            )
            matmul.matmul(*call)
            if self._recording is not None:
                self._recording.append((False, call))
            return out

        return project

    def run_layers(
        self,
        layers: Sequence[Layer],
        hidden: torch.Tensor,
        batch: Batch,
        rope: torch.Tensor,
        cache: KVCache,
        replayable: bool = True,
    ) -> None:
        tables, tasks = batch.block_tables.numpy(), attention.split_into_tasks(batch.chunks)
        step = (rope.numpy(), batch.slots.numpy(), tables, tasks, _bits(cache.keys), _bits(cache.values))
        key = (len(hidden), *layers)
        if graph := self._graphs.get(key):
            graph.replay(hidden.numpy(), step)
            return

        def attend(qkv: torch.Tensor, layer: AttentionLayer) -> torch.Tensor:
            out = torch.empty(len(qkv), cache.spec.heads * cache.spec.head_dim)
            window = layer.window or _NO_WINDOW
            call = (qkv.numpy(), layer.index, *_head_norms(layer), window, out.numpy(), self._threads)
            attention.attention(*call, *step)
            if self._recording is not None:
                self._recording.append((True, call))
            return out

        # A graph keeps its calls in a typed list, so their weights must be of one type.
        record = replayable and len(hidden) <= _GRAPH_ROWS and len(self._weight_types) == 1
        self._recording = [] if record else None
        own = hidden.clone() if record else hidden
        try:
            for layer in layers:
                layer(own, attend)
            if self._recording:
                self._graphs[key] = Graph(own.numpy(), self._recording)
                hidden.copy_(own)
        finally:
            self._recording = None

    def _stored(self, weight: torch.Tensor) -> torch.Tensor:
        # Widening 16-bit weights in registers is exact, so float32 leaves them as they are.
        return weight if self._dtype == torch.float32 else weight.to(self._dtype)

    def _packed(self, weight: torch.Tensor, gated: bool) -> Array:
        """A slab at a time, since packing takes several times the memory of what it packs."""
        sides = weight.unflatten(0, (1 + gated, -1))
        *whole, last = sides.split(_SLAB_ROWS, dim=1)
        tail = matmul.pack(_bits(last.flatten(0, 1)), gated)
        each = _SLAB_ROWS * len(sides) // PANEL_WIDTH
        panels = self._allocate((len(whole) * each + len(tail)) * tail[0].nbytes).view(tail.dtype)
        panels = panels.reshape(-1, *tail.shape[1:])
        for index, slab in enumerate(whole):
            panels[index * each :][:each] = matmul.pack(_bits(slab.flatten(0, 1)), gated)
        panels[-len(tail) :] = tail
        return panels

    def _allocate(self, size_bytes: int) -> Array:
        """Lays small weights end to end in large allocations, which get huge pages."""
        if size_bytes >= _ARENA_BYTES // 8:
            return host.allocate(size_bytes)
        if size_bytes > len(self._arena):
            self._arena = host.allocate(_ARENA_BYTES)
        memory, self._arena = np.split(self._arena, [size_bytes])
        return memory


def _head_norms(layer: AttentionLayer) -> tuple[Array, float]:
    if not (layer.query_norm and layer.key_norm):
        return _NO_HEAD_NORMS, 0.0
    weights = torch.stack((layer.query_norm.weight, layer.key_norm.weight))
    return weights.float().numpy(), float(layer.query_norm.eps)


def _bits(tensor: torch.Tensor) -> Array:
    """The tensor's memory as an array, with 16-bit formats spelt as `simd` expects them."""
    if tensor.dtype == torch.float32:
        return tensor.numpy()
    spelling = simd.BFLOAT16 if tensor.dtype == torch.bfloat16 else simd.FLOAT16
    return tensor.view(torch.int16).numpy().view(spelling)
