"""One way to lay out workers, and the limits that each would derive."""

from dataclasses import dataclass, replace

from cluster.layout import Node
from cluster.limits import Derivation
from cluster.messages import Role
from cluster.wishes import Wishes
from cluster.worker_config import Knobs
from cluster.worker_policy import WorkerLimits
from engine.memory import MemoryBudget
from engine.scheduling.blocks import BLOCK_SIZE
from twinpool.planning.hardware import GPUS_PER_NODE
from twinpool.planning.profile import Profile


@dataclass(frozen=True)
class Deployment:
    wishes: Wishes
    knobs: Knobs
    early_refusal: bool = False
    prefix_aware: bool = True

    @property
    def gpus(self) -> int:
        wishes = self.wishes
        prefill = wishes.prefill_workers or 0
        return (
            prefill * wishes.parallel("prefill").ranks
            + ((wishes.count or 1) - prefill) * wishes.parallel("decode").ranks
        )

    @property
    def nodes(self) -> list[Node]:
        firsts = range(0, self.gpus, GPUS_PER_NODE)
        return [Node(str(first), str(first), 1, GPUS_PER_NODE, not first) for first in firsts]

    @property
    def name(self) -> str:
        wishes = self.wishes
        roles: tuple[Role, ...] = ("prefill", "decode")
        reading, writing = (f" ({wishes.parallel(role)})" * (self.gpus != wishes.count) for role in roles)
        if wishes.mode != "disaggregated":
            return f"{wishes.count} {wishes.mode}{writing}"
        return f"{wishes.prefill_workers} prefill{reading} + {wishes.decode_workers} decode{writing}"


def limits_of(profile: Profile, knobs: Knobs, role: Role) -> tuple[WorkerLimits, int]:
    """As a real worker derives them, with the longest request."""
    tokens = knobs.max_batch_total_tokens or profile.kv_tokens
    derivation = Derivation(
        replace(knobs, max_batch_total_tokens=tokens, speculative_tokens=0),  # There is no text to guess.
        profile.spec,
        role,
        profile.gpu_bytes,
        profile.parallel.pipeline,
    )
    room = MemoryBudget((tokens + BLOCK_SIZE) * profile.kv_bytes_per_token, 0, 0, 0, 0, 0, utilization=1.0)
    step = derivation.step_limits(profile.belief)
    return derivation.worker_limits(
        step, room, BLOCK_SIZE * profile.kv_bytes_per_token
    ), derivation.max_model_len
