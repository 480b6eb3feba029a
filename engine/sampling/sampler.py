"""What every sampler shares: the random numbers, grammar masks, logprobs and a step's result.

A sample's random number is a hash of the request's seed and the token's position. There is no generator
state, so a request gets the same tokens in any batch, on any worker and after a recompute.
"""

import hashlib
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from engine.platforms.device import mark, to_device, to_host
from engine.sampling.grammars import Grammars
from engine.sampling.logprobs import Scores, in_groups
from engine.sampling.masks import Mask, MaskPool
from engine.scheduling.plan import PENDING, Chunk
from engine.scheduling.request import Request, Sample, SamplingParams, plain_sample

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature would overflow, so it counts as 0.
_SEED_AND_POSITION = struct.Struct("<qq")


def uniforms(params: list[SamplingParams], chunks: list[Chunk]) -> NDArray[np.float64]:
    """The random number in [0, 1) that picks the token after each chunk."""
    blake2b, pack = hashlib.blake2b, _SEED_AND_POSITION.pack
    digests = [
        blake2b(pack(each.seed, chunk.position + len(chunk.token_ids)), digest_size=8).digest()
        for each, chunk in zip(params, chunks, strict=True)
    ]
    top_bits: NDArray[np.uint64] = np.frombuffer(b"".join(digests), "<u8") >> 11
    return top_bits.astype(np.float64) * 2.0**-53


@dataclass(frozen=True)
class SampledTokens:
    """One step's tokens, which the device may still be computing. Its methods wait for them."""

    token_ids: torch.Tensor  # [rows], on the device, where the next step can read them without a wait.
    host_token_ids: torch.Tensor
    request_ids: list[int]
    params: list[SamplingParams]
    scores: list[tuple[list[int], Scores]]  # The rows that asked for logprobs, in groups.
    unsampled: dict[int, Sample]  # By row: what replaces the token of a row that had no grammar mask.
    done: torch.Event | None

    @cached_property
    def row_of(self) -> dict[int, int]:
        """By request id. It does not wait."""
        return {request_id: row for row, request_id in enumerate(self.request_ids)}

    def wait(self) -> None:
        if self.done:
            self.done.synchronize()

    def token_id_of(self, request_id: int) -> int | None:
        """None if the request's row had no grammar mask, and so sampled nothing."""
        row = self.row_of[request_id]
        return None if row in self.unsampled else self._arrived_token_ids[row]

    def samples(self) -> list[Sample]:
        """One for each row. Its token is `PENDING` if its grammar's mask was late."""
        token_ids = self._arrived_token_ids
        samples = list(map(plain_sample, token_ids))
        for rows, scores in self.scores:
            top_counts = [self.params[row].logprobs for row in rows]
            scored = scores.samples([token_ids[row] for row in rows], top_counts)
            for row, sample in zip(rows, scored, strict=True):
                samples[row] = sample
        for row, replacement in self.unsampled.items():
            samples[row] = replacement
        return samples

    @cached_property
    def _arrived_token_ids(self) -> list[int]:
        self.wait()
        return self.host_token_ids.tolist()


def tokens_since(start: int, chunk: Chunk, previous: SampledTokens | None) -> list[int] | None:
    """The sequence's tokens from position `start` to the chunk's drafts. It waits for a pending one.

    None if the chunk was planned ahead of a step that then sampled nothing for it.
    """
    assert chunk.history
    known = chunk.history.tokens[start:]
    if chunk.token_ids[0] != PENDING or start > chunk.position:
        return known
    assert previous
    pending = previous.token_id_of(chunk.request_id)
    return None if pending is None else [*known, pending]


class Sampler(ABC):
    """Chooses each step's tokens, on a worker's leader rank.

    Whatever a sampler keeps about a sequence is a cache of what its tokens imply. So a hand-off, a preemption
    or a rolled-back step needs no notice.
    """

    def __init__(self, grammars: Grammars | None = None) -> None:
        self._masks = MaskPool(grammars or Grammars(None, 0, ()))

    def expect(self, request: Request) -> None:
        """Starts to compile the request's grammar, so that it may be ready for the first token."""
        processing = request.sampling.logits_processing
        if processing and processing.grammar:
            self._masks.compile(processing.grammar)

    def forget(self, request_id: int) -> None:
        """Stops the grammar work of a cancelled request."""
        self._masks.cancel(request_id)

    def state_bytes(self, max_num_seqs: int) -> int:
        """The most device memory that logits processors add to a step of top-p samples."""
        return 0

    def sample(
        self,
        logits: torch.Tensor,  # [chunks, vocab_size]. They are not changed.
        chunks: list[Chunk],  # From `sampling_chunks`.
        previous: SampledTokens | None = None,  # The step that supplies pending tokens.
    ) -> SampledTokens:
        """Queues the work and an event after it. Only a grammar is sure to wait for `previous`."""
        params = [chunk.sampling for chunk in chunks if chunk.sampling]
        masks, unsampled = dict[int, bytes](), dict[int, Sample]()
        for row, mask in self._grammar_masks(chunks, previous).items():
            if isinstance(mask, bytes):
                masks[row] = mask
            else:
                unsampled[row] = Sample(PENDING) if mask is None else Sample(0, failure=mask)
        token_ids = self.choose(logits, chunks, params, masks, previous)
        scores = []
        for rows in in_groups([row for row, each in enumerate(params) if each.logprobs is not None]):
            index = to_device(rows, torch.int64, logits.device)
            top_count = max(params[row].logprobs or 0 for row in rows)
            scores.append((rows, Scores.of(logits[index], token_ids[index], top_count)))
        return SampledTokens(
            token_ids=token_ids,
            host_token_ids=to_host(token_ids),
            request_ids=[chunk.request_id for chunk in chunks],
            params=params,
            scores=scores,
            unsampled=unsampled,
            done=mark(logits.device),
        )

    @abstractmethod
    def choose(
        self,
        logits: torch.Tensor,
        chunks: list[Chunk],
        params: list[SamplingParams],
        masks: dict[int, bytes],
        previous: SampledTokens | None,
    ) -> torch.Tensor:
        """A token id for each row, as int64 on the device. `masks` are the rows' packed grammar masks."""

    def _grammar_masks(self, chunks: list[Chunk], previous: SampledTokens | None) -> dict[int, Mask]:
        """By row, for the rows that follow a grammar."""
        masks: dict[int, Mask] = {}
        cursors = {}
        for row, chunk in enumerate(chunks):
            cursor = self._masks.cursor_of(chunk.history) if chunk.history else None
            if not cursor:
                continue
            token_ids = tokens_since(cursor.length, chunk, previous)
            if token_ids is None:
                masks[row] = None
            else:
                cursor.extend(token_ids, chunk.drafts)
                cursors[row] = cursor
        if cursors:
            self._masks.advance(list(cursors.values()), len(chunks))
        return masks | {row: cursor.mask_after(chunks[row].drafts) for row, cursor in cursors.items()}
