"""Chooses tokens from logits.

A draw is a hash of the request's seed and the token's position. It has no state, so it is the same
in any batch, on any worker and after a recompute.
"""

import hashlib
import struct
from dataclasses import replace

import numpy as np
import torch

from engine.scheduling.request import Sample, SamplingParams

GREEDY_BELOW = 1e-5  # A smaller temperature would overflow, so it acts as its limit.
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_ROWS_AT_ONCE = 32  # Bounds the copies of the vocabulary that are alive together.


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


def sample(logits: torch.Tensor, params: list[SamplingParams], positions: list[int]) -> list[Sample]:
    """`logits` is [rows, vocab_size], and `positions` are those of the tokens to be chosen."""
    on_cpu = logits.device.type == "cpu"
    logits = logits.float()
    # On a CPU, NumPy's argmax and sort are vectorised and torch's are not.
    chosen = torch.from_numpy(logits.numpy().argmax(1)) if on_cpu else logits.argmax(1)
    for rows in _groups([row for row, each in enumerate(params) if each.temperature >= GREEDY_BELOW]):
        draws = [uniform(params[row].seed, positions[row]) for row in rows]
        chosen[rows] = _draw(logits[rows], [params[row] for row in rows], draws)
    samples = [Sample(token_id) for token_id in chosen.tolist()]
    for rows in _groups([row for row, each in enumerate(params) if each.logprobs is not None]):
        logprobs = logits[rows].log_softmax(1).nan_to_num_(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)
        own = logprobs.gather(1, chosen[rows, None])[:, 0].tolist()
        top = logprobs.topk(min(max(params[row].logprobs or 0 for row in rows), logits.shape[1]))
        for row, logprob, ids, values in zip(
            rows, own, top.indices.tolist(), top.values.tolist(), strict=True
        ):
            count = params[row].logprobs
            samples[row] = replace(
                samples[row],
                logprob=logprob,
                top_token_ids=tuple(ids[:count]),
                top_logprobs=tuple(values[:count]),
            )
    return samples


def _groups(rows: list[int]) -> list[list[int]]:
    return [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]


def _draw(logits: torch.Tensor, params: list[SamplingParams], draws: list[float]) -> torch.Tensor:
    """Temperature, then top-k, then top-p, then the inverse of the cumulative distribution."""
    vocab_size = logits.shape[1]

    def column(values: list[float] | list[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=dtype, device=logits.device)[:, None]

    temperature = column([each.temperature for each in params], torch.float32)
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature).exp_()
    if any(each.top_k or each.top_p < 1 for each in params):
        if logits.device.type == "cpu":
            ranked = torch.from_numpy(np.sort(weights.numpy())).flip(1)
        else:
            ranked = weights.sort(descending=True).values
        mass = ranked.cumsum(1, dtype=torch.float64)
        last = column([min(each.top_k or vocab_size, vocab_size) - 1 for each in params], torch.int64)
        top_p = column([each.top_p for each in params], torch.float64)
        enough = torch.searchsorted(mass, mass.gather(1, last) * top_p)
        last = torch.where(top_p < 1, torch.minimum(last, enough), last)
        weights.masked_fill_(weights < ranked.gather(1, last), 0)
    mass = weights.cumsum(1, dtype=torch.float64)
    chosen = torch.searchsorted(mass, mass[:, -1:] * column(draws, torch.float64), right=True)
    return chosen[:, 0].clamp_(max=vocab_size - 1)
