"""Requests with their times, and the ways to reshape them."""

import json
import math
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import SetupError

MAX_TOKENS = 10_000_000  # In a prompt or an answer.
MAX_REQUESTS = 1_000_000
CHARS_PER_TOKEN = 4  # For estimates: the server's tokenizer is not at hand.


def estimated_tokens(text: str) -> int:
    return 1 + len(text) // CHARS_PER_TOKEN


@dataclass(frozen=True)
class Item:
    arrival_s: float
    input_tokens: int  # An estimate, where there is a real prompt.
    output_tokens: int
    # An id for each `block_tokens` of the prompt. Equal ids stand for equal text.
    block_ids: tuple[int, ...] = ()
    block_tokens: float = 512.0
    prompt: str | list[Any] | None = None  # Real text, token ids or messages.
    session: str = ""  # The name of the conversation that it is a turn of.

    @classmethod
    def of_prompt(cls, prompt: str | list[Any], output_tokens: int) -> "Item":
        """A lone surrogate, which scraped text has and a request cannot carry, becomes `?`."""
        prompt = json.loads(json.dumps(prompt, ensure_ascii=False).encode(errors="replace"))
        parts = prompt if isinstance(prompt, list) else [prompt]
        text = " ".join(str(part.get("content") if isinstance(part, dict) else part) for part in parts)
        return cls(0.0, estimated_tokens(text), output_tokens, prompt=prompt)

    def block_lengths(self) -> NDArray[np.int64]:
        ends = np.arange(1, len(self.block_ids) + 1) * self.block_tokens
        return np.diff(np.minimum(ends.round().astype(np.int64), self.input_tokens), prepend=0)

    def blocks(self) -> list[tuple[int, int]]:
        """(id, tokens) for the part of the prompt that has ids."""
        return list(zip(self.block_ids, self.block_lengths().tolist(), strict=True))


@dataclass(frozen=True)
class Workload:
    items: Sequence[Item]  # By arrival, the first at 0.
    notes: tuple[str, ...] = ()  # What was done to the source, for whoever reads a result.

    @property
    def rate_rps(self) -> float | None:
        """None if the requests have no times."""
        span_s = self.items[-1].arrival_s
        return (len(self.items) - 1) / span_s if span_s else None

    @property
    def mean_tokens(self) -> tuple[float, float]:
        return fmean(each.input_tokens for each in self.items), fmean(
            each.output_tokens for each in self.items
        )

    def describe(self) -> str:
        timing = (
            f" in {self.items[-1].arrival_s:,.0f} s ({self.rate_rps:.3g} a second)" if self.rate_rps else ""
        )
        inputs, outputs = self.mean_tokens
        return (
            f"{len(self.items):,} requests{timing}, averaging {inputs:,.0f} tokens in and {outputs:,.0f} out"
        )

    def noting(self, note: str, items: Sequence[Item]) -> "Workload":
        return Workload(items, (*self.notes, note))

    def slice(self, skip: int, count: int | None) -> "Workload":
        if skip >= len(self.items):
            raise SetupError(f"--skip {skip} leaves nothing of {len(self.items)} requests")
        items = self.items[skip:][:count]
        if len(items) == len(self.items):
            return self
        return self.noting(
            f"only requests {skip + 1:,} to {skip + len(items):,}", _shifted(items, -items[0].arrival_s)
        )

    def scale_lengths(self, factor: float) -> "Workload":
        def scaled(item: Item) -> Item:
            inputs, outputs = (
                max(1, round(factor * each)) for each in (item.input_tokens, item.output_tokens)
            )
            return replace(
                item, input_tokens=inputs, output_tokens=outputs, block_tokens=factor * item.block_tokens
            )

        if factor != 1 and any(item.prompt for item in self.items):
            raise SetupError("--scale-lengths cannot change real prompts")
        return self if factor == 1 else self.noting(f"lengths times {factor:g}", [*map(scaled, self.items)])

    def at_rate(self, rate_rps: float) -> "Workload":
        """The same pattern of arrivals, faster or slower."""
        factor = (self.rate_rps or 0) / rate_rps
        return replace(self, items=[replace(item, arrival_s=factor * item.arrival_s) for item in self.items])

    def without_times(self) -> "Workload":
        return replace(self, items=[replace(item, arrival_s=0.0) for item in self.items])

    def with_random_arrivals(self, burstiness: float, seed: int) -> "Workload":
        """At one a second. `burstiness` is the intervals' deviation over their mean: 1 is Poisson."""
        rng, shape = random.Random(seed), burstiness**-2 if burstiness > 1e-3 else 0
        intervals = [rng.gammavariate(shape, 1) + 1e-9 if shape else 1 for _ in self.items[1:]]
        times = zip(self.items, accumulate(intervals, initial=0.0), strict=True)
        timed = self.noting(
            f"random arrivals, burstiness {burstiness:g}", [replace(item, arrival_s=at) for item, at in times]
        )
        return timed.at_rate(1.0)

    def with_ties_spread(self, seed: int) -> "Workload":
        """A coarse clock makes bursts that never happened, so each tick's requests are spread over it."""
        groups = [list(group) for _, group in groupby(self.items, key=lambda item: item.arrival_s)]
        if not 1 < len(groups) < 0.9 * len(self.items):
            return self
        rng, starts, items = random.Random(seed), [group[0].arrival_s for group in groups], list[Item]()
        intervals = [later - earlier for earlier, later in pairwise(starts)]
        tick_s = sorted(intervals)[len(intervals) // 2]
        for group, interval_s in zip(groups, [*intervals, tick_s], strict=True):
            offsets = sorted(rng.uniform(0, min(interval_s, tick_s)) for _ in group)
            items += [
                replace(item, arrival_s=item.arrival_s + at) for item, at in zip(group, offsets, strict=True)
            ]
        note = f"requests with equal times are spread at random over up to {tick_s:.2g} s"
        return self.noting(note, _shifted(items, -items[0].arrival_s))


def one_after_another(workloads: Sequence[Workload]) -> Workload:
    """They share no text, even if one is given twice."""
    if len({bool(each.rate_rps) for each in workloads if len(each.items) > 1}) > 1:
        raise SetupError("some of the traces have times and some have none, so they cannot play in turn")
    items, first_id = list[Item](), 0
    for each in workloads:
        start_s = items[-1].arrival_s + (1 / each.rate_rps if each.rate_rps else 0) if items else 0.0
        items += [
            replace(
                item,
                arrival_s=item.arrival_s + start_s,
                block_ids=tuple(first_id + id for id in item.block_ids),
            )
            for item in each.items
        ]
        first_id += 1 + max((max(item.block_ids) for item in each.items if item.block_ids), default=0)
    return Workload(items, tuple(dict.fromkeys(note for each in workloads for note in each.notes)))


def of_lengths(inputs: str, outputs: str, count: int, seed: int) -> Workload:
    rng = random.Random(seed)
    sample_input, sample_output = (
        _distribution(inputs, "--input-tokens", rng),
        _distribution(outputs, "--output-tokens", rng),
    )
    return Workload([Item(0.0, sample_input(), sample_output()) for _ in range(count)])


def _distribution(text: str, flag: str, rng: random.Random) -> Callable[[], int]:
    if match := re.fullmatch(r"([1-9]\d{0,6})(?:-([1-9]\d{0,6})|~(\d(?:\.\d+)?))?", text.replace(" ", "")):
        low, high, sigma = int(match[1]), int(match[2] or match[1]), float(match[3] or 0)
        if sigma:
            return lambda: min(MAX_TOKENS, max(1, round(rng.lognormvariate(math.log(low), sigma))))
        if low <= high:
            return lambda: rng.randint(low, high)
    raise SetupError(
        f"{flag} cannot be {text!r}: give 512, a range (128-1024), or a median and sigma (512~0.8)"
    )


def _shifted(items: Sequence[Item], seconds: float) -> list[Item]:
    return [replace(item, arrival_s=item.arrival_s + seconds) for item in items]
