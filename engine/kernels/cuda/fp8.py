"""FP8 (E4M3) by its bits, since GPUs before sm_89 have no instruction for it."""

import triton
import triton.language as tl


@triton.jit
def from_fp8(codes):
    """uint8 -> float16. Moved into a float16, the bits mean the value over 256, subnormals included."""
    bits = codes.to(tl.uint16)
    halves = (((bits & 0x7F) << 7) | ((bits & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True)
    return halves * 256


@triton.jit
def to_fp8(values):
    """float32 -> uint8. Rounds to the nearest, ties to even, and saturates."""
    size = tl.minimum(tl.abs(values), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + ((bits >> 20) & 1) + (0x7FFFF - (120 << 23))) >> 20
    # Beside 2**14, the last bit of a float32 is worth a subnormal's step.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    sign = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (tl.where(size < 0.015625, subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def load_kv(pointers, mask, like):
    """From a cache of FP8, or of the type of `like`."""
    if pointers.dtype.element_ty == tl.uint8:
        values = from_fp8(tl.load(pointers, mask, other=0)).to(like.dtype)
    else:
        values = tl.load(pointers, mask, other=0.0)
    return values


@triton.jit
def store_kv(pointers, values, mask, scale) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        tl.store(pointers, to_fp8(values.to(tl.float32) / scale), mask)
    else:
        tl.store(pointers, values, mask)
