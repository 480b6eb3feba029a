"""Chooses tokens from logits.

A draw is a hash of the request's seed and the token's position. It has no state, so it is the same
in any batch, on any worker and after a recompute.
"""

import hashlib
import struct
from dataclasses import dataclass

import numpy as np
import torch

from engine.device import to_device, to_host
from engine.scheduling.request import Sample, SamplingParams

GREEDY_BELOW = 1e-5  # A smaller temperature would overflow, so it acts as its limit.
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_ROWS_AT_ONCE = 32  # Bounds the copies of the vocabulary that are alive together.


def uniform(seed: int, position: int) -> float:
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


@dataclass(frozen=True)
class Drawn:
    """The copies to the host are queued, so `samples` is valid once the device has caught up."""

    token_ids: torch.Tensor  # On the device, where the next step can read them at once.
    host_token_ids: torch.Tensor
    # For each group of rows: which, the chosen tokens' logprobs, the likeliest tokens and theirs.
    logprobs: list[tuple[list[int], torch.Tensor, torch.Tensor, torch.Tensor]]
    params: list[SamplingParams]

    def samples(self) -> list[Sample]:
        samples = [Sample(token_id) for token_id in self.host_token_ids.tolist()]
        for rows, *columns in self.logprobs:
            for row, own, ids, values in zip(rows, *(each.tolist() for each in columns), strict=True):
                count = self.params[row].logprobs
                samples[row] = Sample(samples[row].token_id, own, tuple(ids[:count]), tuple(values[:count]))
        return samples


def sample(logits: torch.Tensor, params: list[SamplingParams], positions: list[int]) -> Drawn:
    """`logits` is [rows, vocab_size], and `positions` are those of the tokens to be chosen."""
    device = logits.device
    # On a CPU, NumPy's argmax and sort are vectorised and torch's are not.
    chosen = torch.from_numpy(logits.float().numpy().argmax(1)) if device.type == "cpu" else logits.argmax(1)
    for rows in _groups([row for row, each in enumerate(params) if each.temperature >= GREEDY_BELOW]):
        index, draws = (
            to_device(rows, torch.int64, device),
            [uniform(params[row].seed, positions[row]) for row in rows],
        )
        chosen.index_copy_(0, index, _draw(logits[index].float(), [params[row] for row in rows], draws))
    reports = []
    for rows in _groups([row for row, each in enumerate(params) if each.logprobs is not None]):
        index = to_device(rows, torch.int64, device)
        logprobs = (
            logits[index].float().log_softmax(1).nan_to_num_(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)
        )
        top = logprobs.topk(min(max(params[row].logprobs or 0 for row in rows), logits.shape[1]))
        own = logprobs.gather(1, chosen[index][:, None])[:, 0]
        reports.append((rows, to_host(own), to_host(top.indices), to_host(top.values)))
    return Drawn(chosen, to_host(chosen), reports, params)


def _groups(rows: list[int]) -> list[list[int]]:
    return [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]


def _draw(logits: torch.Tensor, params: list[SamplingParams], draws: list[float]) -> torch.Tensor:
    """Temperature, then top-k, then top-p, then the inverse of the cumulative distribution."""
    vocab_size = logits.shape[1]

    def column(values: list[float] | list[int], dtype: torch.dtype) -> torch.Tensor:
        return to_device(values, dtype, logits.device)[:, None]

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
