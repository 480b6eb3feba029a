"""Compares the Triton sampler with the reference at start-up, which also loads all its kernels."""

import numpy as np
import torch

from engine.sampling.device.sampler import TritonSampler
from engine.sampling.reference import ReferenceSampler
from engine.sampling.sampler import Sampler
from engine.scheduling.plan import PENDING, Chunk
from engine.scheduling.request import LogitsProcessing, Request, SamplingParams
from engine.scheduling.sequence import Sequence

# Tokens with any real chance. They are few, so that no random number falls within rounding of a boundary.
_LIKELY_TOKENS = 200


def check_sampler(device: torch.device, vocab_size: int, dtype: torch.dtype) -> None:
    """Raises `ArithmeticError` unless both samplers choose the same tokens."""
    generator = torch.Generator().manual_seed(0)
    likely = torch.randperm(vocab_size, generator=generator)[:_LIKELY_TOKENS]
    row = torch.full((vocab_size,), -30.0)
    row[likely] = torch.linspace(3, 0, len(likely))
    ranked = likely.tolist()

    # Each logits processor demotes one of the likeliest tokens, so that a later one wins only if all work.
    in_prompt, in_output, pending, draft, biased, stop, masked = (
        ranked[rank % len(ranked)] for rank in range(7)
    )
    processing = LogitsProcessing(
        presence_penalty=0.5,
        repetition_penalty=1.5,
        biased_token_ids=(biased,),
        biases=(-1.0,),
        min_tokens=5,
    )
    greedy = SamplingParams(logits_processing=processing)
    sequence = Sequence(Request((in_prompt,), 9, greedy, stop_token_ids=(stop,), output=(in_output,)))
    mask = np.packbits(np.arange(vocab_size) != masked, bitorder="little").tobytes()
    params = [
        greedy,
        SamplingParams(temperature=0.7, seed=1),
        SamplingParams(temperature=1.0, top_p=0.9, seed=2),
        SamplingParams(temperature=1.5, top_k=40, top_p=0.7, min_p=0.2, seed=3),
    ]
    chunks = [Chunk(index, [0], 2, [[]], each) for index, each in enumerate(params)]
    chunks[0].token_ids, chunks[0].draft_tokens, chunks[0].history = [PENDING, draft], 1, sequence
    logits = row.to(dtype).repeat(len(chunks), 1)
    previous_logits = (torch.arange(vocab_size) == pending)[None].to(dtype)

    def chosen(sampler: Sampler, where: torch.device) -> list[int]:
        previous = sampler.sample(previous_logits.to(where), [Chunk(0, [0], 1, [[]], SamplingParams())])
        return sampler.choose(logits.to(where), chunks, params, {0: mask}, previous).tolist()

    actual = chosen(TritonSampler(device, vocab_size), device)
    expected = chosen(ReferenceSampler(), torch.device("cpu"))
    if actual != expected:
        raise ArithmeticError(f"chose tokens {actual} where the reference chose {expected}")
