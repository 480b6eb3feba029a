from collections import Counter
from itertools import product

import pytest

from engine.distributed.parallel import Parallel, Shard, tensor_sizes
from engine.models.spec import ModelSpec
from kvtransfer.routes import most_routes, routes_between


def spec(heads, kv_heads):
    return ModelSpec("llama", "", 1, 1, 1, heads, kv_heads, 4, 0.0, True, 1, (None,) * 6, ())


@pytest.mark.parametrize("model", [spec(8, 2), spec(12, 6), spec(12, 3), spec(4, 1)])
def test_every_rank_gets_each_of_its_values_once_from_a_rank_that_has_it(model):
    shapes = [Parallel(*each) for each in product(tensor_sizes(model), (1, 2, 3))]
    for sender, receiver in product(shapes, shapes):
        got = Counter()
        for route in routes_between(model, sender, receiver):
            assert set(route.layers) <= set(route.sender.layers) and set(route.kv_heads) <= set(
                route.sender.kv_heads
            )
            got.update(product([route.receiver.rank], route.layers, route.kv_heads))
        shares = [Shard(model, receiver, rank) for rank in range(receiver.ranks)]
        assert got == Counter(
            each for own in shares for each in product([own.rank], own.layers, own.kv_heads)
        )


def test_like_shapes_need_one_lane_for_each_rank_and_copies_share_the_sending():
    model, four = spec(8, 2), Parallel(4)
    assert [(route.sender.rank, route.receiver.rank) for route in routes_between(model, four, four)] == [
        (n, n) for n in range(4)
    ]
    assert most_routes(model, Parallel(), Parallel(2, 3), sending=False) == 6


@pytest.mark.parametrize("model", [spec(8, 2), spec(4, 1)])
def test_between_any_two_owners_of_a_sequence_each_value_goes_once_and_to_no_other_rank(model):
    shapes = [Parallel(4), Parallel(2, 2, data=True), Parallel(3, expert=True, data=True)]
    for sender, receiver in product(shapes, shapes):
        routes = routes_between(model, sender, receiver)
        for lane in product(range(sender.data_ranks), range(receiver.data_ranks)):
            got = Counter()
            for route in (each for each in routes if each.lane == lane):
                assert not sender.data or route.sender.tp_rank == lane[0]
                got.update(product([route.receiver.rank], route.layers, route.kv_heads))
            shares = [Shard(model, receiver, rank) for rank in range(receiver.ranks)]
            owners = [own for own in shares if not receiver.data or own.tp_rank == lane[1]]
            assert got == Counter(
                each for own in owners for each in product([own.rank], own.layers, own.kv_heads)
            )
