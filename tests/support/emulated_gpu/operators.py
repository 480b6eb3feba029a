"""Gives torch's CUDA operators their values.

Each runs twice: on the device, for torch's own checks, allocations and launches, and then on the CPU,
over the same bytes.
"""

import threading

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.emulated_gpu import driver

aten = torch.ops.aten
_CPU = torch.device("cpu")
# Operators that leave values alone, or read one with a plain copy.
_NATIVE = {
    aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided, aten.set_,
    aten.resize_, aten.record_stream, aten.is_pinned, aten._unsafe_view, aten._local_scalar_dense,
    aten.is_same_size, aten.is_set_to,
}  # fmt: skip


def install():
    """A dispatch mode holds for one thread, so every thread gets its own."""
    # cuDNN has a CUDA runtime of its own inside, which the emulation does not reach.
    torch.backends.cuda.enable_cudnn_sdp(False)
    bootstrap = threading.Thread._bootstrap_inner

    def bootstrap_with_values(thread):
        torch._C._push_on_torch_dispatch_stack(_Values())
        try:
            bootstrap(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = bootstrap_with_values
    torch._C._push_on_torch_dispatch_stack(_Values())


class _Values(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise the first operator imports torch's compiler, which takes seconds.

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.is_view or op.overloadpacket in _NATIVE or op.namespace != "aten":
            return op(*args, **kwargs)
        if not any(map(_is_cuda, _leaves((args, kwargs)))):
            return op(*args, **kwargs)
        if _host_needs_values(op, args):
            return _run_synchronously(op, args, kwargs)
        with driver.silent_copies():
            result = op(*args, **kwargs)
        driver.launch(_Computation(op, args, kwargs, result))
        return result


class _Computation:
    """Like a captured kernel it knows addresses and shapes, and keeps no device tensor alive."""

    def __init__(self, op, args, kwargs, result):
        self._op = op
        self._reads, self._writes = _spans_in((args, kwargs)), _spans_in(result)
        self._args, self._kwargs, outputs = _mapped(_on_host, (args, kwargs, result))
        self._outputs = _leaves(outputs)
        copies_without_waiting = op is aten._to_copy.default and kwargs.get("non_blocking", False)
        copies_without_waiting |= op is aten.copy_.default and args[2:] == (True,)
        self._is_late = copies_without_waiting and not result.is_cuda and result.is_pinned()

    def __call__(self, stream):
        driver.check_access(stream, str(self._op), *self._spans())
        values = _CPU_FORMS.get(self._op, self._op)(*self._args, **self._kwargs)
        for output, value in zip(self._outputs, _leaves(values), strict=False):
            if output is not None and output.data_ptr() != value.data_ptr():
                output.copy_(value)
        if self._is_late:
            driver.withhold(stream, self._outputs[0])

    def _spans(self):
        """Reads and writes. Streams share the KV cache by its blocks, so selections must be exact."""
        if self._op.overloadpacket not in (aten.index_select, aten.index_copy_):
            return self._reads, self._writes
        whole, dim, index = self._args[:3]
        selected = [_spans_of(whole.select(dim, each)) for each in index.tolist()] if whole.numel() else []
        return selected + self._reads[1:], selected if self._op is aten.index_copy_.default else self._writes


def _leaves(tree):
    """Like torch's `tree_leaves`, which is several times slower."""
    if isinstance(tree, tuple | list | dict):
        return [
            leaf for each in (tree.values() if isinstance(tree, dict) else tree) for leaf in _leaves(each)
        ]
    return [tree]


def _mapped(change, tree):
    if isinstance(tree, dict):
        return {name: _mapped(change, each) for name, each in tree.items()}
    return tuple(_mapped(change, each) for each in tree) if isinstance(tree, tuple | list) else change(tree)


def _is_cuda(value):
    return value.is_cuda if isinstance(value, torch.Tensor) else getattr(value, "type", None) == "cuda"


def _host_needs_values(op, args):
    """Whether the operator's result, or its shape, makes the host wait for the device."""
    if (
        op.overloadpacket is aten.prod
    ):  # It does not, but torch compiles it with NVRTC, which is not emulated.
        return True
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.isdisjoint(op.tags)


def _run_synchronously(op, args, kwargs):
    stream = torch.cuda.current_stream()
    driver.check_access(stream.cuda_stream, str(op), _spans_in((args, kwargs)), [])
    stream.synchronize()
    values = op(*_mapped(_on_host, args), **_mapped(_on_host, kwargs))
    return _mapped(lambda each: each.contiguous().cuda() if isinstance(each, torch.Tensor) else each, values)


def _on_host(value):
    if isinstance(value, torch.Generator):
        return torch.Generator().manual_seed(value.initial_seed() + value.get_offset())
    if not _is_cuda(value):
        return value
    if isinstance(value, torch.device):
        return _CPU
    storage = value.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    return torch.empty(0, dtype=value.dtype).set_(alias, value.storage_offset(), value.shape, value.stride())


def _spans_in(values):
    tensors = (each for each in _leaves(values) if isinstance(each, torch.Tensor))
    return [_spans_of(tensor) for tensor in tensors if tensor.is_cuda and tensor.numel()]


def _spans_of(tensor):
    """The bytes that a view covers."""
    if tensor.is_contiguous():
        return np.array([(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)], np.uint64)
    starts, length = np.array([tensor.data_ptr()], np.uint64), tensor.itemsize
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride * tensor.itemsize == length:
            length *= size
        elif stride:
            starts = (starts + np.arange(size, dtype=np.uint64)[:, None] * (stride * tensor.itemsize)).ravel()
    return np.stack([starts, starts + length], axis=1)


def _rms_norm(x, shape, weight, eps):
    return torch.nn.functional.rms_norm(x, shape, weight, eps)


def _efficient_attention(q, k, v, bias, needs_log_sum, dropout=0.0, is_causal=False, *, scale=None):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal, scale=scale)


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    def scaled(codes, scales):
        for dim in (0, 1):
            scales = scales.repeat_interleave(-(-codes.shape[dim] // scales.shape[dim]), dim)
        return codes.float() * scales[: len(codes), : codes.shape[1]]

    return scaled(a, scale_a) @ scaled(b, scale_b)


# For operators that only a GPU has. Each gives the first result, as the others serve only for gradients.
_CPU_FORMS = {
    aten._scaled_mm.default: _scaled_mm,
    aten._fused_rms_norm.default: _rms_norm,
    aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
}
