"""Predicts a request's TTFT and ITL on given workers, from the load that the router has counted. Pure.

A worker prefills in what its decodes leave of each step. Streams end at random, after the mean length of an
output, and the prompts ahead in the queue become streams in their turn.
"""

import math

from cluster.routing.links import Link
from cluster.routing.load import LatencyEstimate
from cluster.routing.reuse import Reuse
from cluster.routing.workers import WorkerState
from engine.scheduling.batch_cap import MIN_SEQS
from engine.scheduling.budget import MIN_CHUNK_TOKENS
from engine.scheduling.request import Tile
from prefill_worker.role import MAX_PASSES

_SLOWED_BY_CHUNKS = 1.5
_SHORTEST_PREFILL_S = 1e-9


def estimate_latency(
    prefill: WorkerState,
    decode: WorkerState,
    link: Link | None,
    length: int,
    reuse: Reuse,
    sent: int,
    output_tokens: float,
    tiles: tuple[Tile, ...] = (),
) -> LatencyEstimate:
    """Of a prompt's `length` tokens, `reuse` spares the prefill of some, and `sent` cross the link."""
    capacity, cached = prefill.ready.capacity, reuse.tokens
    # On a noisy machine, a tiny model's profile may find no cost but that of the step itself.
    prefill_s = max(capacity.prefill_s(cached, length, tiles), _SHORTEST_PREFILL_S)
    is_long = length - cached > capacity.long_prompt_tokens
    ahead_s = _work_ahead_s(prefill, prefill_s, is_long)
    if (ranks := capacity.data_ranks) > 1:  # It goes to the rank with the shortest queue, which may be idle.
        ahead_s = max(0.0, ahead_s - (ranks - 1) * prefill_s / 2) / ranks
    position = (cached + length) / 2
    ttft_s = chunked_prefill_s(prefill, ahead_s + prefill_s, position, *streams_on(prefill))
    if prefill.pending or ttft_s > capacity.step_budget_s:
        # The streams change meanwhile, so estimate again with those of half-way through.
        lifetimes = ttft_s / (output_tokens * capacity.step_budget_s)
        half_way = streams_on(prefill, lifetimes / 2, 0.5)
        ttft_s = chunked_prefill_s(prefill, ahead_s + prefill_s, position, *half_way)
    queue_s = ttft_s * ahead_s / (ahead_s + prefill_s)
    ttft_s += reuse.load_s
    if reuse.fetch_s:
        ttft_s += max(0.0, prefill.queued_fetch_us / 1e6 + reuse.fetch_s - queue_s)

    lifetime_s = output_tokens * decode.ready.capacity.step_budget_s
    streams, context = streams_on(decode, ttft_s / lifetime_s, 1.0)
    itl_s, fullness = decode_step(decode, streams + 1, context + length)
    if fullness > 1 and streams >= 1:
        # A pool that is full of long contexts has steps far under the budget, so its streams end sooner.
        until_room_s = min(lifetime_s, _SLOWED_BY_CHUNKS * itl_s * output_tokens) * math.log(fullness)
        ttft_s += until_room_s
        queue_s += until_room_s
    if decode.reserved:
        fullness = max(fullness, fullness_of(decode, 1, length))
    if decode.queued_prefill_us:  # Its steps are filled up with chunks.
        itl_s = max(itl_s, decode.ready.capacity.step_budget_s)
    # The KV arrives in the middle of one step, and the token comes with the next.
    second_token_s = link.lag_s_per_token * sent + 2 * itl_s if link else 0.0
    link_id = link.id if link else None
    return LatencyEstimate(
        prefill, decode, link_id, length, reuse, prefill_s, is_long, queue_s, ttft_s, itl_s, fullness,
        second_token_s, tiles,
    )  # fmt: skip


def _work_ahead_s(worker: WorkerState, prefill_s: float, is_long: bool) -> float:
    """The prefill work that the worker would do for others before it has finished this prompt."""
    queued_s, long_s = worker.queued_prefill_us / 1e6, worker.queued_long_prefill_us / 1e6
    short_s = queued_s - long_s
    if is_long:  # Later short prompts pass it, for as long as their queue stays as busy as it is.
        return long_s + max(short_s, MAX_PASSES * min(long_s, short_s)) + min(MAX_PASSES * prefill_s, short_s)
    # It passes the long prompts, except in the steps that they lead.
    return queued_s + (min(long_s, (short_s + prefill_s) / MAX_PASSES) - long_s)


def fullness_of(worker: WorkerState, more_streams: int = 0, more_tokens: int = 0) -> float:
    """How full the worker is with its streams and its reservations. See `decode_step`."""
    streams, context = streams_on(worker)
    return decode_step(
        worker, streams + worker.reserved + more_streams, context + worker.reserved_tokens + more_tokens
    )[1]


def decode_step(worker: WorkerState, streams: float, context_tokens: float) -> tuple[float, float]:
    """A step's time with no chunk, and the worker's fullness.

    Fullness is the largest used fraction of three limits: the ITL SLO, the batch slots and the KV pool.
    """
    capacity = worker.ready.capacity
    of_pool = capacity.kv_fraction(streams, context_tokens)
    if capacity.kv_windows and (widest := capacity.kv_windows[0]):
        context_tokens = min(context_tokens, streams * widest)
    parts = capacity.stages * capacity.data_ranks
    step_s = capacity.cost.decodes_s(streams / parts, context_tokens / parts)
    drift = worker.speed.decode_drift
    fixed_s = capacity.cost.step_s
    of_slo = (step_s - fixed_s) / max(capacity.step_budget_s / drift - fixed_s, 1e-9)
    # Where the SLO is out of reach, it still takes a few streams.
    of_slo = min(of_slo, streams / MIN_SEQS / capacity.data_ranks)
    max_seqs = worker.speed.max_num_seqs or capacity.max_num_seqs
    return step_s * drift, max(of_slo, streams / max_seqs, of_pool)


def streams_on(worker: WorkerState, lifetimes: float = 0.0, starting: float = 0.0) -> tuple[float, float]:
    """The expected number of streams, and their tokens, after so many mean lifetimes of a stream.

    In that time, the fraction `starting` of the worker's pending requests begin to decode.
    """
    surviving = math.exp(-lifetimes)
    begun = starting * (1 - surviving) / lifetimes if lifetimes > 1e-6 else starting
    context = worker.load_tokens - worker.pending_tokens - worker.outgoing_tokens
    return (
        worker.streams * surviving + worker.pending * begun,
        context * surviving + worker.pending_tokens * begun,
    )


def chunked_prefill_s(
    worker: WorkerState, work_s: float, position: float, streams: float, context: float
) -> float:
    """How long `work_s` of prefill takes beside those streams, in chunks at about `position`."""
    capacity, drift = worker.ready.capacity, worker.speed.chunk_drift
    cost, stages, tokens = capacity.cost, capacity.stages, float(capacity.chunk_tokens)
    decodes, context = (each / stages / capacity.data_ranks for each in (streams, context))  # In each step.
    decodes_s, free = cost.decodes_s(decodes, context), max(0.0, cost.free_tokens - decodes)
    if streams > 0.5 and capacity.chunking:
        in_time = cost.tokens_within(position, capacity.step_budget_s / drift - decodes_s, free)
        tokens = min(tokens, max(min(in_time, (worker.step_tokens or math.inf) - decodes), MIN_CHUNK_TOKENS))
    # Each chunk reads the KV before it once more, which does none of the work.
    steps, rest = divmod(work_s / max(cost.chunk_s(position, tokens) - cost.chunk_s(position, 0), 1e-9), 1)
    steps /= stages  # A pipeline's steps overlap, but for the last.
    chunks_s = steps * cost.chunk_s(position, tokens, free) + cost.chunk_s(position, rest * tokens, free)
    running = 0.5 if streams > 0.5 else 0.0  # What is left of the step under way.
    return drift * (chunks_s + (running + steps + 1) * decodes_s)
