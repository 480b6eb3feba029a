"""A mixture of experts as one operator, over products that each kind of kernels supplies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch


@dataclass(frozen=True)
class Routing:
    """A step's choices of experts, sorted on the device. Token t's are choices `t * top_k` and on."""

    order: torch.Tensor  # [choices]: their indices, by expert.
    bounds: torch.Tensor  # [experts + 1]: where each expert's begin in `order`, and where the last's end.

    @classmethod
    def of(cls, chosen: torch.Tensor, experts: int) -> "Routing":
        by_expert, order = chosen.flatten().long().sort(stable=True)
        return cls(order, torch.searchsorted(by_expert, torch.arange(experts + 1, device=chosen.device)))

    @cached_property
    def bounds_on_host(self) -> list[int]:
        """On an accelerator, this waits for the device."""
        return self.bounds.tolist()


# [tokens or choices, inputs] -> [choices, outputs]. Each choice's row is multiplied by its expert's weight.
# The row of a choice that names none of the experts is left unwritten.
GroupedProjection = Callable[[torch.Tensor, Routing], torch.Tensor]


def one_expert_at_a_time(
    projections: Sequence[Callable[[torch.Tensor], torch.Tensor]], outputs: int
) -> GroupedProjection:
    def project(x: torch.Tensor, routing: Routing) -> torch.Tensor:
        bounds, choices = routing.bounds_on_host, len(routing.order)
        order = routing.order[bounds[0] : bounds[-1]]
        rows = x[order // (choices // len(x))]
        parts = [
            projection(rows[start - bounds[0] : stop - bounds[0]])
            for projection, start, stop in zip(projections, bounds, bounds[1:], strict=False)
            if start < stop
        ]
        out = x.new_empty(choices, outputs)
        return out.index_copy_(0, order, torch.cat(parts)) if parts else out

    return project


@dataclass(frozen=True)
class MixtureOfExperts:
    count: int
    up: GroupedProjection
    activation: Callable[[torch.Tensor], torch.Tensor]
    down: GroupedProjection
    first: int | None = None  # Set where a choice may be of none of these: the number of the first of them.

    def __call__(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """[tokens, hidden] -> the same. `chosen` and `weights` are [tokens, top_k]."""
        chosen = chosen - self.first if self.first else chosen
        routing = Routing.of(chosen, self.count)
        results = self.down(self.activation(self.up(x, routing)), routing).view(*chosen.shape, -1)
        if self.first is not None:
            results.masked_fill_(((chosen < 0) | (chosen >= self.count))[..., None], 0)
        return (results * weights.to(x.dtype)[..., None]).sum(1)
