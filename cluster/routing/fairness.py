"""Orders tenants' requests by their shares, with start-time fair queueing. Pure.

Nothing waits here. Each request is given a turn, and the workers' queues serve the lowest turn first. A
tenant's turns advance by what its requests cost, divided by its share. So one that floods the server gets
turns far ahead, and one with nothing waiting gets the turn that is being served now.
"""

from dataclasses import dataclass, field

from cluster.calls import Payer

OUTPUT_WEIGHT = 2  # An output token costs as much as this many of a prompt.
ASSUMED_OUTPUT_TOKENS = 256  # Until the request ends, and its true cost is known.
_FADING = 0.98  # With each late offer of any tenant.


@dataclass(eq=False)
class _Account:
    share: float
    next_turn: float = 0.0
    last_turn: int = 0
    waiting: dict["Ticket", None] = field(default_factory=dict)  # With no token yet, in the order of turns.
    waiting_cost: int = 0
    in_flight: int = 0
    late_offers: float = 0.0  # Its recent requests that came when the queue was too long. Older ones fade.


@dataclass(eq=False, slots=True)
class Ticket:
    account: _Account
    turn: int
    cost: int


def cost_of(prompt_tokens: int, output_tokens: int) -> int:
    return prompt_tokens + OUTPUT_WEIGHT * output_tokens


class FairQueue:
    def __init__(self) -> None:
        self._accounts: dict[str, _Account] = {}
        self._backlogged: dict[_Account, None] = {}  # Those that have a request waiting.
        self._serving_turn = self._last_turn = 0

    def enter(self, payer: Payer, cost: int) -> Ticket:
        account = self._account_of(payer)
        if self._backlogged:
            heads = (next(iter(each.waiting)).turn for each in self._backlogged)
            self._serving_turn = max(self._serving_turn, min(heads))
        else:
            self._serving_turn = self._last_turn
        # A refund never lets a request pass an earlier one of its own tenant.
        turn = max(self._serving_turn, int(account.next_turn), account.last_turn)
        account.last_turn, account.next_turn = turn, turn + cost / account.share
        self._last_turn = max(self._last_turn, turn)
        ticket = Ticket(account, turn, cost)
        account.waiting[ticket] = self._backlogged[account] = None
        account.waiting_cost += cost
        account.in_flight += 1
        return ticket

    def stop_waiting(self, ticket: Ticket) -> None:
        account = ticket.account
        if ticket in account.waiting:
            del account.waiting[ticket]
            account.waiting_cost -= ticket.cost
            if not account.waiting:
                del self._backlogged[account]

    def leave(self, ticket: Ticket, true_cost: int) -> None:
        self.stop_waiting(ticket)
        ticket.account.in_flight -= 1
        ticket.account.next_turn += (true_cost - ticket.cost) / ticket.account.share

    def fraction_ahead(self, payer: Payer) -> float:
        """How much of the load a new request of the tenant would wait for, from 0 to 1.

        While its own backlog is served, each other tenant is served in proportion to its share. Streams fill
        the workers too, so a tenant with fewer requests in flight than another never waits for all.
        """
        account = self._account_of(payer)

        def use(each: _Account) -> float:
            return (each.in_flight + (each is account)) / each.share

        of_streams = use(account) / max(map(use, self._accounts.values()))
        if not (total := sum(each.waiting_cost for each in self._backlogged)):
            return of_streams
        own = account.waiting_cost / account.share
        ahead = sum(min(each.waiting_cost, own * each.share) for each in self._backlogged)
        return min(of_streams, ahead / total)

    def note_late_offer(self, payer: Payer) -> bool:
        """Returns whether this tenant, for its share, offers the most while the queue is too long."""
        account = self._account_of(payer)
        for each in self._accounts.values():
            each.late_offers *= _FADING
        account.late_offers += 1 / account.share
        return all(account.late_offers >= each.late_offers for each in self._accounts.values())

    def _account_of(self, payer: Payer) -> _Account:
        account = self._accounts.get(payer.name) or self._accounts.setdefault(
            payer.name, _Account(payer.share)
        )
        account.share = payer.share
        return account
