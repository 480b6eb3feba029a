"""How arrays spell narrow numbers.

NumPy has no bfloat16 and Numba has no float16, so an array's integer type says which format it holds.
"""

import numpy as np

BFLOAT16 = np.uint16
FLOAT16 = np.int16
FP8 = np.uint8
# Word i of a vector holds lanes i and i + width / 2, so one shift and one mask widen it.
BFLOAT16_PAIRS = np.uint32
# A word holds two neighbouring terms of one sum, which AVX-512's bfloat16 dot product takes as they are.
BFLOAT16_TERMS = np.int32
# The same for integers, which multiply at twice the rate of float32: a lane is two weights of a byte each, or
# two inputs of 16 bits. The sums are then integers too, until `simd.finished`.
INT8_TERMS = np.uint64
INT16_TERMS = np.uint32
