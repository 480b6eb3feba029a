"""The vision encoder's share of a step, and the account of its outputs."""

import random
from dataclasses import replace

import pytest

from cluster.protocol.messages import Cancel, Reserve, Submit
from decode_worker.reservations import ReservationPreempted
from engine.scheduling.budget import EncoderLimits
from engine.scheduling.request import Sample, Tile
from kvtransfer.protocol import FirstToken
from tests.support.policy import COST, Bench, request


def with_tiles(id, images, max_tokens=2, **more):
    """`images` are (name, tokens, seconds to encode). Five tokens of text come before each, and after all."""
    tiles, position = [], 5
    for name, tokens, seconds in images:
        tiles.append(Tile(tokens, seconds, bytes([name]), b"pixels", position=position))
        position += tokens + 5
    keys = tuple(tile.key for tile in tiles)
    return request(id, position, max_tokens, tiles=tuple(tiles), extra_keys=keys, **more)


class CheckingRunner:
    """Keeps the books that a real runner would, and fails where that one would."""

    def __init__(self, limits):
        self.limits, self.outputs, self.under_way, self.step_times = limits, {}, None, []

    def run(self, plan):
        seconds = COST.shape_s([(chunk.position, len(chunk.token_ids)) for chunk in plan if chunk.token_ids])
        for work in filter(None, (chunk.encoder_slice for chunk in plan)):
            for digest in work.evicted:
                self.outputs.pop(digest, None)
            digest, done = (work.tile.digest, 0) if work.tile.inputs else self.under_way
            assert digest == work.tile.digest and done < work.until_flops <= work.tile.flops
            seconds += work.until_flops - done
            self.under_way = (digest, work.until_flops)
            if work.until_flops == work.tile.flops:
                self.outputs[digest], self.under_way = work.tile.tokens, None
            assert sum(self.outputs.values()) <= self.limits.cache_tokens
        for chunk in plan:
            for tile in chunk.tiles:
                assert tile.digest in self.outputs
                assert not self.limits.whole_tile_tokens or tile.end <= chunk.position + len(chunk.token_ids)
        self.step_times.append(seconds)
        return [Sample(7) for chunk in plan if chunk.sampling]


def bench_of(role="colocated", cache_tokens=1000, whole_tile_tokens=0, **limits):
    encoder = EncoderLimits(1.0, cache_tokens, whole_tile_tokens)
    return Bench(role, CheckingRunner(encoder), encoder=encoder, **limits)


def test_streams_keep_their_itl_while_tiles_that_are_far_longer_are_encoded():
    bench = bench_of(itl_slo_ms=500, max_batch_prefill_tokens=512)
    for id in range(1, 5):
        bench.submit(id, 8, max_tokens=200)
    bench.step()
    bench.handle(Submit(with_tiles(9, [(name, 64, 1.7) for name in range(17)], max_tokens=1)))
    steps = 0
    while not bench.tokens(9):
        assert bench.step().keys() >= {1, 2, 3, 4}
        steps += 1
    assert max(bench.runner.step_times) <= 0.451
    assert 0.45 * steps < 1.1 * (17 * 1.7 + COST.chunk_s(0, 17 * 69))


def test_a_tile_is_encoded_once_under_any_text_but_again_for_another_tenant():
    bench = bench_of()
    for id, salt in ((1, b""), (2, b""), (3, b"other")):
        bench.handle(Submit(with_tiles(id, [(0, 64, 1.0)], cache_salt=salt)))
    bench.finish()
    assert bench.policy.scheduler.encoder.encoded_tiles == 2


def test_a_two_way_tile_goes_whole_even_past_the_limit_and_the_window():
    bench = bench_of(whole_tile_tokens=100, max_batch_prefill_tokens=32, sliding_window=24)
    bench.handle(Submit(with_tiles(1, [(0, 100, 0.01), (1, 100, 0.01)])))
    assert [step[1] for step in bench.finish() if step[1]] == [5, 100, 5, 100, 5, 1]


def test_a_stream_whose_pixels_are_elsewhere_goes_back_to_the_router_when_it_is_preempted():
    bench = bench_of("decode", kv_blocks=6)
    bench.submit(1, 10, max_tokens=70)
    bench.handle(Reserve(with_tiles(2, [(0, 20, 1.0)], max_tokens=60).without_pixels(), 1))
    bench.handle(FirstToken(2, 1, 7, transfers=0))
    bench.finish()
    assert bench.sent(ReservationPreempted) == [ReservationPreempted(2)]
    assert len(bench.tokens(1)) == 70 and 0 < len(bench.tokens(2)) < 59 and bench.is_clean


@pytest.mark.parametrize("seed", range(150))
def test_every_request_ends_whatever_is_cancelled_preempted_evicted_or_out_of_memory(seed):
    rng = random.Random(seed)
    partial = rng.randint(1, 3)
    bench = bench_of(
        cache_tokens=rng.choice([60, 130, 1000]),
        whole_tile_tokens=rng.choice([0, 60]),
        max_batch_prefill_tokens=rng.choice([17, 64, 400]),
        itl_slo_ms=rng.choice([20, 100, 1e9]),
        kv_blocks=rng.choice([24, 200]),
        sliding_window=rng.choice([None, 20]),
        max_long_partial_prefills=partial,
        max_num_partial_prefills=partial + 1,
        prefix_caching=rng.random() < 0.7,
    )
    images = [(name, rng.randint(1, 60), rng.uniform(0.001, 0.3)) for name in range(6)]
    wanted = {}
    for id in range(1, 13):
        asked = with_tiles(id, rng.choices(images, k=rng.randint(0, 4)), rng.randint(1, 30))
        bench.handle(Submit(replace(asked, prompt=(0,) * len(asked.prompt), priority=rng.randint(0, 1))))
        wanted[id] = asked.max_tokens
        for _ in range(rng.randint(0, 6)):
            if rng.random() < 0.05 and bench.policy.plan(bench.now):
                bench.policy.out_of_memory()
            bench.step()
        if rng.random() < 0.25:
            bench.handle(Cancel(gone := rng.randint(1, id)))
            wanted.pop(gone, None)
    for _ in range(20_000):
        if not bench.step():
            break
    assert {id: len(bench.tokens(id)) for id in wanted} == wanted and bench.is_clean
