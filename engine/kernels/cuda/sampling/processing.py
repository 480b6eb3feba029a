"""Logit bias, penalties, `min_tokens` and grammar masks, in one pass over the rows that use any."""

import torch
import triton
import triton.language as tl

from engine.kernels.cuda.sampling.layout import (
    BANS_STOP_TOKENS,
    BIAS_COUNT,
    DRAFT_TOKENS,
    FIRST_DRAFT,
    FREQUENCY_PENALTY,
    IN_PROMPT,
    IS_STOP_TOKEN,
    LOGITS_ROW,
    MASK_ROW,
    MAX_BIASES,
    OUTPUT_ONCE,
    PARAM_COLUMNS,
    PENDING_ROW,
    PRESENCE_PENALTY,
    PROCESSING_COLUMNS,
    REPETITION_PENALTY,
    SLOT,
)

_TILE = 2048
_LARGEST_LOGIT = tl.constexpr(torch.finfo(torch.float32).max / 4)  # As in the reference.


@triton.jit
def _process_tokens(row, tokens, wanted, bias, mask_bytes, IS_BIASED: tl.constexpr) -> None:
    """Writes the processed logits of some of one row's tokens. `mask_bytes` have their grammar bits."""
    logits, out, states, slot_params, pending_token, drafts, draft_tokens, bans_stop_tokens = row
    raw = tl.load(logits + tokens, wanted, other=0.0).to(tl.float32)
    state = tl.load(states + tokens, wanted, other=0)
    count = state // OUTPUT_ONCE + (tokens == pending_token).to(tl.int32)
    for draft in range(draft_tokens):
        count += (tokens == tl.load(drafts + draft).to(tl.int32)).to(tl.int32)
    is_repeat = (count > 0) | ((state & IN_PROMPT) != 0)

    value = raw + bias
    scale = tl.where(is_repeat, tl.load(slot_params + REPETITION_PENALTY), 1.0)
    value = tl.where(value > 0, tl.div_rn(value, scale), value * scale)
    penalty = tl.load(slot_params + PRESENCE_PENALTY) + tl.load(slot_params + FREQUENCY_PENALTY) * count
    value -= tl.where(count > 0, penalty, 0.0)
    # Comparisons, unlike `tl.clamp`, leave NaN as it is.
    value = tl.where(value > _LARGEST_LOGIT, _LARGEST_LOGIT, value)
    value = tl.where(value < -_LARGEST_LOGIT, -_LARGEST_LOGIT, value)
    if not IS_BIASED:
        value = tl.where(is_repeat, value, raw)

    is_masked = ((mask_bytes.to(tl.int32) >> (tokens & 7)) & 1) == 0
    is_banned = bans_stop_tokens & ((state & IS_STOP_TOKEN) != 0)
    tl.store(out + tokens, tl.where(is_masked | is_banned, float("-inf"), value), wanted)


@triton.jit
def _process_logits(
    logits, out, processing, slot_params, token_states, biases, masks, previous_token_ids, drafts, vocab_size,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    index, first_token = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE
    processing += index * PROCESSING_COLUMNS
    slot = tl.load(processing + SLOT)
    slot_params += slot * PARAM_COLUMNS
    pending_row = tl.load(processing + PENDING_ROW)
    row = (
        logits + tl.load(processing + LOGITS_ROW) * vocab_size,
        out + index * vocab_size,
        token_states + slot * vocab_size,
        slot_params,
        tl.load(previous_token_ids + pending_row, pending_row >= 0, other=-1).to(tl.int32),
        drafts + tl.load(processing + FIRST_DRAFT),
        tl.load(processing + DRAFT_TOKENS).to(tl.int32),
        tl.load(processing + BANS_STOP_TOKENS) != 0,
    )
    mask_row = tl.load(processing + MASK_ROW)
    masks += mask_row * tl.cdiv(vocab_size, 8)

    octets = first_token // 8 + tl.arange(0, TILE // 8)
    mask_bytes = tl.load(masks + octets, (mask_row >= 0) & (octets * 8 < vocab_size), other=255)
    tokens = octets[:, None] * 8 + tl.arange(0, 8)[None, :]
    _process_tokens(row, tokens, tokens < vocab_size, 0.0, mask_bytes[:, None], False)

    # Biases are few, so this tile's biased tokens are computed a second time, over the first result.
    tl.debug_barrier()
    biases += slot * (2 * MAX_BIASES)
    bias_count = tl.load(slot_params + BIAS_COUNT).to(tl.int32)
    for start in range(0, bias_count, TILE // 8):
        entries = start + tl.arange(0, TILE // 8)
        biased = tl.load(biases + entries, entries < bias_count, other=-1)
        in_tile = (biased >= first_token) & (biased < first_token + TILE)
        bias = tl.load(biases + MAX_BIASES + entries, in_tile, other=0).to(tl.float32, bitcast=True)
        biased_mask_bytes = tl.load(masks + biased // 8, (mask_row >= 0) & in_tile, other=255)
        _process_tokens(row, biased, in_tile, bias, biased_mask_bytes, True)


def process_logits(
    logits: torch.Tensor,  # [rows, vocab_size], contiguous
    processing: torch.Tensor,  # This and the next three are described in `layout`.
    slot_params: torch.Tensor,
    token_states: torch.Tensor,
    biases: torch.Tensor,
    masks: torch.Tensor,  # uint8, a bit for each token of each row with a grammar
    previous_token_ids: torch.Tensor,
    drafts: torch.Tensor,
) -> torch.Tensor:
    """[len(processing), vocab_size] in float32. It changes none of its arguments."""
    rows, vocab_size = len(processing), logits.shape[1]
    out = logits.new_empty(rows, vocab_size, dtype=torch.float32)
    _process_logits[(triton.cdiv(vocab_size, _TILE), rows)](
        logits, out, processing, slot_params, token_states, biases, masks, previous_token_ids, drafts,
        vocab_size, _TILE, num_warps=8,
    )  # fmt: skip
    return out
