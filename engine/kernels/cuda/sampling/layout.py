"""The tables that the host fills and the sampling kernels read. Most names are a column's index.

A kernel imports these by name. Triton's cache of compiled kernels does not see a change in `module.NAME`.
"""

import triton.language as tl

# `slot_params`: float32, a row for each batch slot.
IS_GREEDY = tl.constexpr(0)
INVERSE_TEMPERATURE = tl.constexpr(1)
LOG_MIN_P = tl.constexpr(2)
TOP_K = tl.constexpr(3)  # 0 keeps every token.
TOP_P = tl.constexpr(4)
PRESENCE_PENALTY = tl.constexpr(5)
FREQUENCY_PENALTY = tl.constexpr(6)
REPETITION_PENALTY = tl.constexpr(7)
BIAS_COUNT = tl.constexpr(8)
PARAM_COLUMNS = tl.constexpr(9)

# `tasks`: int64, a row for each token to sample, and `processing`, for each row of logits to process.
LOGITS_ROW = tl.constexpr(0)
SLOT = tl.constexpr(1)
# Only in `tasks`.
OUTPUT_ROW = tl.constexpr(2)
UNIFORM = tl.constexpr(3)  # The bits of a float64.
TASK_COLUMNS = tl.constexpr(4)
# Only in `processing`.
PENDING_ROW = tl.constexpr(2)  # Where the previous step's output has a token still to be counted, or -1.
MASK_ROW = tl.constexpr(3)  # -1 for no grammar.
BANS_STOP_TOKENS = tl.constexpr(4)
FIRST_DRAFT = tl.constexpr(5)  # Where `drafts` has the draft tokens that are to be counted, and how many.
DRAFT_TOKENS = tl.constexpr(6)
PROCESSING_COLUMNS = tl.constexpr(7)

# `token_states`: int32, [batch slots, vocab_size]. An entry is a sum of these.
IN_PROMPT = tl.constexpr(1)
IS_STOP_TOKEN = tl.constexpr(2)
OUTPUT_ONCE = tl.constexpr(4)  # For each time that the token is in the output.

# `biases`: int32, [batch slots, 2, MAX_BIASES]: token ids, and then the bits of their float32 biases.
MAX_BIASES = tl.constexpr(4096)
