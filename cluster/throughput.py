"""How much of a busy worker's time a request takes, in pools and colocated. Pure.

The planner chooses the layouts to simulate by it, and the role balancer whether to keep pools.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

_PARTS = range(1, 2049)  # Of the most streams that a step may have. A mean need not be a whole number.


@dataclass(frozen=True)
class Traffic:
    """A mean request."""

    prefill_tokens: float  # Those of its prompt that are not cached.
    output_tokens: float


@dataclass(frozen=True)
class RequestTimes:
    """In steps that are as full as the limits allow."""

    prefill_s: float  # On a worker with no streams.
    decode_s: float
    colocated_s: float
    chunked_tokens_per_s: float  # How fast a prompt advances on that colocated worker.

    def pools_gain(self, workers: int, prefill_workers: int) -> float:
        """How many times as much that split serves as one pool.

        Pools gain where a step's fixed cost is most of the ITL SLO, as when every step reads all experts.
        """
        pools_rps = min(prefill_workers / self.prefill_s, (workers - prefill_workers) / self.decode_s)
        return pools_rps * self.colocated_s / workers

    @classmethod
    def of(
        cls,
        traffic: Traffic,
        step_s: Callable[[float, float], float],
        most_streams: float,
        most_chunk_tokens: int,
        budget_s: float,
    ) -> "RequestTimes":
        """`step_s` takes a step's streams and its prompt tokens."""
        decodes = max(traffic.output_tokens - 1, 0.1)

        def fullest(tokens_per_stream: float) -> tuple[float, float]:
            most = (
                min(most_streams, most_chunk_tokens / tokens_per_stream)
                if tokens_per_stream
                else most_streams
            )

            def time_s(part: int) -> float:
                return step_s(streams := most * part / len(_PARTS), streams * tokens_per_stream)

            part = max(1, bisect_right(_PARTS, budget_s, key=time_s))
            return most * part / len(_PARTS), time_s(part)

        streams, alone_s = fullest(0)
        sharing, shared_s = fullest(ratio := traffic.prefill_tokens / decodes)
        return cls(
            prefill_s=traffic.prefill_tokens / most_chunk_tokens * step_s(0, most_chunk_tokens),
            decode_s=decodes * alone_s / streams,
            colocated_s=decodes * shared_s / sharing,
            chunked_tokens_per_s=sharing * ratio / shared_s,
        )
