"""Makes the limits on concurrency and tokens hold for all front ends together.

Each asks the others what they have in flight and have spent, four times a second. So a burst that is spread
over several can pass a limit by what arrives in that time.
"""

import asyncio
import time
from collections import Counter
from typing import Any

from twinpool.serving.admission import ConcurrencyLimiter
from twinpool.serving.peers import Peers
from twinpool.serving.tenants import Tenants

_EVERY_S = 0.25


class SharedLimits:
    def __init__(self, own_id: str, peers: Peers, limiter: ConcurrencyLimiter, tenants: Tenants) -> None:
        self._id, self._limiter, self._tenants = own_id, limiter, tenants
        self._gather = peers.on_all(self._usage)
        self._counted: dict[tuple[str, str], int] = {}  # Tokens, by front end and tenant.

    async def follow_forever(self) -> None:
        while True:
            _, *others = await self._gather()
            self._adopt(others)
            await asyncio.sleep(_EVERY_S)

    def _usage(self) -> dict[str, Any]:
        now_s = time.monotonic()
        limited = {
            name: [tenant.choices_in_flight, tenant.own_tokens, tenant.spent_tokens(now_s)]
            for name, tenant in self._tenants.by_name.items()
            if tenant.choices_in_flight or tenant.own_tokens
        }
        return {"id": self._id, "choices": self._limiter.choices_in_flight, "tenants": limited}

    def _adopt(self, others: list[dict[str, Any]]) -> None:
        self._limiter.choices_elsewhere = sum(other["choices"] for other in others)
        tenants, choices, now_s = self._tenants.by_name, Counter[str](), time.monotonic()
        is_first_round = not self._counted
        for other in others:
            self._counted[other["id"], ""] = 0
            for name, (in_flight, tokens, spent) in other["tenants"].items():
                choices[name] += in_flight
                new_tokens = max(0, tokens - self._counted.get((other["id"], name), 0))
                self._counted[other["id"], name] = tokens
                if tenant := tenants.get(name):
                    # A front end that has just started takes over what the others' buckets hold.
                    behind = max(0.0, spent - tenant.spent_tokens(now_s))
                    tenant.fill(behind if is_first_round else new_tokens, now_s)
        for name, tenant in tenants.items():
            tenant.choices_elsewhere = choices[name]
