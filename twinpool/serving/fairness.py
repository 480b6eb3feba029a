"""Orders tenants' requests by their shares, with start-time fair queueing. Pure.

Nothing waits here. Each request is given a turn, and the workers' queues serve the lowest turn first. A
tenant's turns advance by what its requests cost, divided by its share. So one that floods the server gets
turns far ahead, and one with nothing waiting gets the turn that is being served now.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from twinpool.serving.tenants import Tenant

OUTPUT_WEIGHT = 2  # An output token costs as much as this many of a prompt.
ASSUMED_OUTPUT_TOKENS = 256  # Until the request ends, and its true cost is known.


@dataclass(eq=False)
class Ticket:
    tenant: Tenant
    turn: int
    cost: int


@dataclass
class _Account:
    next_turn: float = 0.0
    last_turn: int = 0
    waiting: dict[Ticket, None] = field(default_factory=dict)  # With no token yet, in the order of turns.
    waiting_cost: int = 0


def cost_of(prompt_tokens: int, output_tokens: int) -> int:
    return prompt_tokens + OUTPUT_WEIGHT * output_tokens


class FairQueue:
    def __init__(self) -> None:
        self._accounts = WeakKeyDictionary[Tenant, _Account]()
        self._backlogged: dict[Tenant, _Account] = {}  # Those that have a request waiting.
        self._serving_turn = self._last_turn = 0

    def enter(self, tenant: Tenant, cost: int) -> Ticket:
        account = self._accounts.setdefault(tenant, _Account())
        if self._backlogged:
            heads = (next(iter(each.waiting)).turn for each in self._backlogged.values())
            self._serving_turn = max(self._serving_turn, min(heads))
        else:
            self._serving_turn = self._last_turn
        # A refund never lets a request pass an earlier one of its own tenant.
        turn = max(self._serving_turn, int(account.next_turn), account.last_turn)
        account.last_turn, account.next_turn = turn, turn + cost / tenant.config.share
        self._last_turn = max(self._last_turn, turn)
        ticket = Ticket(tenant, turn, cost)
        account.waiting[ticket] = None
        account.waiting_cost += cost
        self._backlogged[tenant] = account
        return ticket

    def stop_waiting(self, ticket: Ticket) -> None:
        account = self._accounts[ticket.tenant]
        if ticket in account.waiting:
            del account.waiting[ticket]
            account.waiting_cost -= ticket.cost
            if not account.waiting:
                del self._backlogged[ticket.tenant]

    def leave(self, ticket: Ticket, true_cost: int) -> None:
        self.stop_waiting(ticket)
        self._accounts[ticket.tenant].next_turn += (true_cost - ticket.cost) / ticket.tenant.config.share

    def fraction_ahead(self, tenant: Tenant) -> float:
        """How much of the load a new request of the tenant would wait for, from 0 to 1.

        While its own backlog is served, each other tenant is served in proportion to its share. Streams fill
        the workers too, so a tenant with fewer requests in flight than another never waits for all.
        """
        most = max(map(_use, [tenant, *self._accounts]))
        of_streams = _use(tenant) / most if most else 1.0
        if not (total := sum(each.waiting_cost for each in self._backlogged.values())):
            return of_streams
        own = self._backlogged.get(tenant, _Account()).waiting_cost / tenant.config.share
        ahead = sum(
            min(each.waiting_cost, own * other.config.share) for other, each in self._backlogged.items()
        )
        return min(of_streams, ahead / total)


def _use(tenant: Tenant) -> float:
    return tenant.choices_in_flight / tenant.config.share
