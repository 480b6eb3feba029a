"""The kernel interface over the compiled CPU code.

Activations and sums are float32 for every dtype. With bfloat16, where the processor multiplies that faster,
a projection rounds its input to it. With int8 weights it rounds its input to 16-bit integers.
"""

# torch comes first so that Numba finds its OpenMP runtime loaded, and the two share one thread pool.
import torch  # isort: skip

import math
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numba
import numpy as np

from engine.execution.kv_cache import KVCache
from engine.kernels.attention.backend import TRANSPOSED_KEYS, AttentionLayer
from engine.kernels.attention.metadata import AttentionMetadata
from engine.kernels.attention.reference import ReferenceAttention, attend_within_tiles
from engine.kernels.cpu import attention, compact, formats, lora, matmul, quantized
from engine.kernels.cpu.experts import Experts
from engine.kernels.cpu.graph import Attend, Call, Graph, Product, weights_of
from engine.kernels.cpu.norm import LANES
from engine.kernels.cpu.panels import ADD, GATE, STORE
from engine.kernels.cpu.simd import Array
from engine.kernels.cpu.tiles import HAS_AVX2, HAS_FAST_BFLOAT16, PANEL_WIDTH
from engine.kernels.interface import Attention, HeadNorms, Layer, Lookup, Norm, Projection, SparseMlp
from engine.kernels.linear.method import LinearWeight
from engine.kernels.linear.quantized import Code, QuantizedWeight
from engine.kernels.linear.unquantized import FloatWeight
from engine.kernels.lora import LoraStack
from engine.kernels.reference import ReferenceKernels
from engine.platforms import host

_ARENA_BYTES = 64 << 20
_SLAB_ROWS = 1024  # Whole groups of panels, of either width.
_NOTHING = np.empty(0, np.float32)
_NO_HEAD_NORMS = np.empty((0, 0), np.float32)
_NO_ADAPTERS = np.empty((2, 0), np.int64)
_NO_WINDOW = 1 << 30


class CpuKernels(ReferenceKernels):
    """Use it from the thread that made it: Numba keeps a thread count for each calling thread."""

    def __init__(self, dtype: torch.dtype, threads: int, has_spare_memory: bool = False) -> None:
        """With spare memory, bfloat16 weights also get a `compact` copy."""
        # The back end serves only latent attention, which the fused kernel lacks.
        super().__init__(torch.device("cpu"), torch.float32, ReferenceAttention(TRANSPOSED_KEYS))
        self._dtype = dtype
        self._may_compact, self._has_compacted = has_spare_memory and HAS_AVX2, False
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        self._arena = host.allocate(0)
        self._graphs: dict[tuple[Layer, ...], Graph | None] = {}
        self._kv_arrays = WeakKeyDictionary[KVCache, tuple[Array, Array]]()
        self._recording: list[Call] | None = None  # While it is set, calls are noted and not run.
        self._rows_by_slot = _NO_ADAPTERS

    @property
    def name(self) -> str:
        return super().name + " with a compact copy of the weights" * self._has_compacted

    def embeddings(self, weight: torch.Tensor) -> Lookup:
        return partial(self._stored(weight).clone().index_select, 0)

    def tied_embeddings(self, weight: torch.Tensor, norm: Norm) -> tuple[Lookup, Projection]:
        """A token's row is gathered from the output layer's panels."""
        stored = self._stored(weight)
        packed = self._packed(FloatWeight(stored), None, norm, gated=False, lora_stack=None)
        lanes = np.arange(PANEL_WIDTH)
        if packed.panels.dtype == formats.BFLOAT16_PAIRS:
            lanes = lanes.reshape(-1, 2).T.ravel()
        # [panels, inputs, lanes, 1], or with half the inputs and 2 for `BFLOAT16_TERMS`.
        by_lane = packed.panels.view(f"i{stored.itemsize}").reshape(*packed.panels.shape[:2], PANEL_WIDTH, -1)
        dtype, width = stored.dtype, stored.shape[1]

        def look_up(token_ids: torch.Tensor) -> torch.Tensor:
            panel, column = np.divmod(token_ids.numpy(), PANEL_WIDTH)
            return torch.from_numpy(by_lane[panel, :, lanes[column]].reshape(-1, width)).view(dtype)

        return look_up, self._product(packed, len(weight), STORE)

    def select_adapters(self, slots: torch.Tensor, count: int) -> None:
        self._rows_by_slot = lora.by_slot(slots.numpy())

    def _projection(
        self,
        weight: LinearWeight,
        bias: torch.Tensor | None,
        norm: Norm | None,
        gated: bool,
        lora_stack: LoraStack | None,
    ) -> Projection:
        packed = self._packed(weight, bias, norm, gated, lora_stack)
        return self._product(packed, weight.shape[0] // (1 + gated), GATE if gated else STORE)

    def _product(self, packed: matmul.Weight, outputs: int, plain_ending: int) -> Projection:
        def project(x: torch.Tensor, add_to: torch.Tensor | None = None) -> torch.Tensor:
            out = torch.empty(x.shape[0], outputs) if add_to is None else add_to
            ending = plain_ending if add_to is None else ADD
            if self._recording is None:
                adapters = self._rows_by_slot if packed.lora_stack.size else _NO_ADAPTERS
                matmul.matmul(x.numpy(), packed, adapters, out.numpy(), ending, self.threads)
            else:
                self._recording.append((Product(packed, ending), x, out))
            return out

        return project

    def fused_sparse_mlp(self, mlp: SparseMlp) -> Callable[[torch.Tensor], None] | None:
        weights = [*mlp.gate_ups, *mlp.downs]
        if any(each.input_order is not None for each in (mlp.router, *weights)):
            return None
        fused = Experts(
            norm=mlp.norm.weight.float().numpy(),
            eps=float(mlp.norm.eps),
            router=mlp.router.dense().to(torch.float32, copy=True).contiguous().numpy(),
            gate_ups=[self._packed(each, None, None, gated=True, lora_stack=None) for each in mlp.gate_ups],
            downs=[self._packed(each, None, None, gated=False, lora_stack=None) for each in mlp.downs],
            inner=mlp.downs[0].shape[1],
            top_k=mlp.top_k,
            shares_add_up=mlp.shares_add_up,
        )
        if not _have_one_format(weights_of(fused)):
            return None

        def add_to(hidden: torch.Tensor) -> None:
            if self._recording is None:
                fused.add_to(hidden.numpy(), self.threads)
            else:
                self._recording.append((fused, hidden, hidden))

        return add_to

    def run_layers(
        self,
        layers: Sequence[Layer],
        hidden: torch.Tensor,
        metadata: AttentionMetadata,
        rope: torch.Tensor,
        cache: KVCache,
        replayable: bool = True,
    ) -> None:
        chunks, spec = metadata.chunks.as_lists(), cache.spec
        step = (
            rope.numpy(),
            metadata.slots.contiguous().numpy(),
            metadata.block_tables.contiguous().numpy(),
            attention.split_into_tasks(chunks),
            *self._keys_and_values(cache),
            matmul.scratch(*attention.partials_shape(chunks, spec.heads, spec.kv_heads, spec.head_dim)),
        )

        def attend(
            qkv: torch.Tensor, layer: AttentionLayer, head_norms: HeadNorms | None = None
        ) -> torch.Tensor:
            out = torch.empty(len(qkv), cache.spec.heads * cache.spec.head_dim)
            window = (layer.window or _NO_WINDOW) * (-1 if layer.chunked else 1)
            scale = 1 / math.sqrt(cache.spec.head_dim) if layer.scale is None else float(layer.scale)
            sinks = _NOTHING if layer.sinks is None else layer.sinks.numpy()
            norms, eps = _stacked(head_norms)
            weighing = (window, scale, float(layer.soft_cap or 0), sinks, *layer.kv_scales)
            if self._recording is None:
                attention.attention(
                    self.threads,
                    qkv.numpy(),
                    layer.index,
                    layer.group,
                    norms,
                    eps,
                    weighing,
                    out.numpy(),
                    step,
                )
                if metadata.tile_spans:  # The kernel has rotated the queries in place.
                    query = qkv.unflatten(1, (-1, cache.spec.head_dim))[:, : cache.spec.heads]
                    attend_within_tiles(query, out, layer, self.attention.layout, cache, metadata)
            else:
                self._recording.append((Attend(layer.index, layer.group, norms, eps, *weighing), qkv, out))
            return out

        graph = self._graph(tuple(layers), hidden, attend) if replayable else None
        if graph:
            graph.replay(hidden.numpy(), self._rows_by_slot, cache.spec.heads, self.threads, step)
        else:
            for layer in layers:
                layer(hidden, attend)

    def _keys_and_values(self, cache: KVCache) -> tuple[Array, Array]:
        if cache not in self._kv_arrays:
            keys, values = self.attention.layout.views(cache.storage)
            self._kv_arrays[cache] = _bits(keys.mT), _bits(values)
        return self._kv_arrays[cache]

    def _graph(self, layers: tuple[Layer, ...], hidden: torch.Tensor, attend: Attention) -> Graph | None:
        if layers not in self._graphs:
            self._graphs[layers] = self._record(layers, hidden[:0], attend)
        return self._graphs[layers]

    def _record(self, layers: Sequence[Layer], no_rows: torch.Tensor, attend: Attention) -> Graph | None:
        """None unless all weights have one format."""
        self._recording = calls = list[Call]()
        try:
            for layer in layers:
                layer(no_rows, attend)
        finally:
            self._recording = None
        weights = [weight for call, _, _ in calls for weight in weights_of(call)]
        return Graph(no_rows, calls) if _have_one_format(weights) else None

    def _stored(self, weight: torch.Tensor) -> torch.Tensor:
        # Widening 16-bit weights in registers is exact, so float32 leaves them as they are.
        return weight if self._dtype == torch.float32 else weight.to(self._dtype)

    def _packed(
        self,
        weight: LinearWeight,
        bias: torch.Tensor | None,
        norm: Norm | None,
        gated: bool,
        lora_stack: LoraStack | None,
    ) -> matmul.Weight:
        into_panels, outputs = partial(matmul.pack, gated=gated), weight.shape[0]

        def pack(rows: torch.Tensor) -> Array:
            slab = weight.rows(rows)
            if not isinstance(slab, QuantizedWeight):
                return into_panels(self._float_words(slab.dense()))
            if slab.code == Code.INT8 and slab.scales is None:
                if HAS_AVX2 and not slab.shape[1] % LANES:
                    return into_panels(slab.values.contiguous().view(torch.int16).numpy()).view(
                        formats.INT8_TERMS
                    )
                return into_panels(slab.values.view(torch.int8).numpy())
            return quantized.pack(slab, into_panels)

        affine = _NOTHING
        if bias is not None or isinstance(weight, QuantizedWeight):
            factors = weight.row_scales if isinstance(weight, QuantizedWeight) else torch.ones(outputs)
            terms = torch.zeros(outputs) if bias is None else bias.float()
            affine = into_panels(torch.stack((factors, terms), 1).numpy()).ravel()
        panels, words = self._in_slabs(pack, torch.arange(outputs).view(1 + gated, -1)), compact.NONE
        if self._may_compact and panels.dtype == formats.BFLOAT16_PAIRS:
            words = compact.pack(panels, self._allocate)
            self._has_compacted |= bool(words.size)
        return matmul.Weight(
            panels=panels,
            compact=words,
            coding=quantized.coding_of(weight) if isinstance(weight, QuantizedWeight) else 0,
            affine=affine,
            norm=norm.weight.float().numpy().copy() if norm else _NOTHING,
            eps=float(norm.eps) if norm else 0.0,
            lora_stack=lora.describe(lora_stack) if lora_stack else lora.NONE,
        )

    def _float_words(self, weight: torch.Tensor) -> Array:
        weight = self._stored(weight)
        rounds = HAS_FAST_BFLOAT16 and self._dtype == weight.dtype == torch.bfloat16
        if rounds and not weight.shape[1] % LANES:
            weight = weight.contiguous().view(torch.int32)  # `BFLOAT16_TERMS`
        return _bits(weight)

    def _in_slabs(self, pack: Callable[[torch.Tensor], Array], sides: torch.Tensor) -> Array:
        """Packs some rows of each side at a time, since packing takes several times their memory."""
        *whole, last = sides.split(_SLAB_ROWS, dim=1)
        tail = pack(last.flatten())
        each = _SLAB_ROWS * len(sides) // PANEL_WIDTH
        panels = self._allocate((len(whole) * each + len(tail)) * tail[0].nbytes).view(tail.dtype)
        panels = panels.reshape(-1, *tail.shape[1:])
        for index, slab in enumerate(whole):
            panels[index * each :][:each] = pack(slab.flatten())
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


def _have_one_format(weights: list[matmul.Weight]) -> bool:
    return len({each.panels.dtype for each in weights}) == 1


def _stacked(head_norms: HeadNorms | None) -> tuple[Array, float]:
    """The norms' weights as one array, and their epsilon."""
    if head_norms is None:
        return _NO_HEAD_NORMS, 0.0
    weights = torch.stack((head_norms.query.weight, head_norms.key.weight))
    return weights.float().numpy(), float(head_norms.query.eps)


def _bits(tensor: torch.Tensor) -> Array:
    """The tensor's memory as an array, with 16-bit formats spelt as `formats` has them."""
    if tensor.element_size() != 2:
        return tensor.numpy()
    spelling = formats.BFLOAT16 if tensor.dtype == torch.bfloat16 else formats.FLOAT16
    return tensor.view(torch.int16).numpy().view(spelling)
