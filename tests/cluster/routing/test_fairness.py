import random
import uuid
from collections import Counter

import pytest

from cluster.calls import Payer
from cluster.routing.fairness import FairQueue


def tenant(share=1):
    return Payer(uuid.uuid4().hex, share)


@pytest.mark.parametrize("seed", range(10))
def test_waiting_tenants_are_served_by_share_whatever_they_ask_for_or_seem_to_cost(seed):
    rng, queue, served, waiting = random.Random(seed), FairQueue(), Counter(), []
    true_factor = {tenant(1): 1, tenant(3): 0.5, tenant(2): 2}
    backlog = dict(zip(true_factor, (40, 5, 10), strict=True))
    payer_of = {}
    for _ in range(3000):
        for each, wanted in backlog.items():
            while sum(payer_of[ticket] is each for ticket in waiting) < wanted:
                waiting.append(queue.enter(each, rng.randint(10, 1000)))
                payer_of[waiting[-1]] = each
        waiting.remove(first := min(waiting, key=lambda ticket: ticket.turn))
        queue.leave(first, cost := round(first.cost * true_factor[payer_of[first]]))
        served[payer_of[first]] += cost
    for each in true_factor:
        assert served[each] / served.total() == pytest.approx(each.share / 6, rel=0.1)


def test_one_tenant_keeps_its_order_of_arrival_through_refunds():
    rng, queue, only, turns, waiting = random.Random(0), FairQueue(), tenant(), [], []
    for _ in range(500):
        waiting.append(queue.enter(only, rng.randint(1, 1000)))
        turns.append(waiting[-1].turn)
        while waiting and rng.random() < 0.5:
            queue.leave(waiting.pop(rng.randrange(len(waiting))), rng.randint(0, 100))
        assert queue.fraction_ahead(only) == pytest.approx(1)
    assert turns == sorted(turns)


def test_a_newcomer_goes_to_the_head_and_has_no_credit_for_its_absence():
    queue, flood, newcomer = FairQueue(), tenant(), tenant()
    tickets = [queue.enter(flood, 100) for _ in range(50)]
    for ticket in tickets[:30]:
        queue.leave(ticket, 100)
    assert (queue.fraction_ahead(newcomer), queue.fraction_ahead(flood)) == (0, 1)
    assert [queue.enter(newcomer, 100).turn for _ in range(5)] == [each.turn for each in tickets[30:35]]
    assert queue.fraction_ahead(newcomer) == pytest.approx(6 / 20)


def test_with_nothing_waiting_the_next_place_is_not_for_whoever_has_most_streams():
    queue, flood, newcomer = FairQueue(), tenant(), tenant()
    for _ in range(10):
        queue.stop_waiting(queue.enter(flood, 100))
    assert (queue.fraction_ahead(newcomer), queue.fraction_ahead(flood)) == (0.1, 1)


def test_the_overload_is_put_down_to_whoever_offers_the_most_for_its_share():
    queue, flood, modest, large = FairQueue(), tenant(), tenant(), tenant(100)
    for _ in range(20):
        assert all(queue.note_late_offer(flood) for _ in range(10))
        assert not any(queue.note_late_offer(each) for each in (modest, modest, *[large] * 20))
    assert [queue.note_late_offer(modest) for _ in range(100)][-1]
