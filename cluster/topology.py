"""The operator's choices of mode, number and shape of workers, under their settings' names."""

from dataclasses import astuple, dataclass, replace
from typing import Any, Literal

from cluster.protocol.messages import Role
from engine.distributed.parallel import Parallel
from engine.platforms.accelerators import DeviceName

# The settings for the fields of `Parallel`. Each also has one for each pool.
SHAPE = ("tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel", "enable_dp_attention")


@dataclass(frozen=True)
class TopologyConfig:
    mode: Literal["auto", "colocated", "disaggregated"] = "auto"
    device: Literal["auto"] | DeviceName = "auto"
    workers: int | None = None
    prefill_workers: int | None = None
    decode_workers: int | None = None
    min_workers: int | None = None
    max_workers: int | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    prefill_tensor_parallel_size: int | None = None
    prefill_pipeline_parallel_size: int | None = None
    decode_tensor_parallel_size: int | None = None
    decode_pipeline_parallel_size: int | None = None
    enable_expert_parallel: bool = False
    enable_dp_attention: bool = False
    prefill_enable_expert_parallel: bool | None = None
    prefill_enable_dp_attention: bool | None = None
    decode_enable_expert_parallel: bool | None = None
    decode_enable_dp_attention: bool | None = None

    def parallel(self, role: Role) -> Parallel:
        """A worker's parallel sizes. Workers are colocated only if both pools have the same."""
        pool = "prefill" if role == "prefill" else "decode"
        tensor, pipeline, expert, data = (
            getattr(self, name) if (own := getattr(self, f"{pool}_{name}")) is None else own for name in SHAPE
        )
        return Parallel(tensor, pipeline, expert and tensor > 1, data and tensor > 1)

    def with_shapes(self, prefill: Parallel, decode: Parallel) -> "TopologyConfig":
        pools = {"prefill_": prefill, "decode_": decode} if prefill != decode else {"": decode}
        unset: dict[str, Any] = {f"{pool}_{name}": None for pool in ("prefill", "decode") for name in SHAPE}
        chosen: dict[str, Any] = {
            pool + name: value
            for pool, shape in pools.items()
            for name, value in zip(SHAPE, astuple(shape), strict=True)
        }
        return replace(self, **(unset | chosen))

    @property
    def starts_at_a_given_split(self) -> bool:
        return (
            self.mode == "auto"
            and not self.shapes_differ
            and bool(self.prefill_workers and self.decode_workers)
        )

    @property
    def shapes_differ(self) -> bool:
        """Whether the two pools have different parallel sizes."""
        return self.parallel("prefill") != self.parallel("decode")

    @property
    def count(self) -> int | None:
        """How many workers to start with, if the settings say."""
        if self.max_workers and not (self.workers or self.prefill_workers or self.decode_workers):
            return self.min_workers or 1
        if self.workers or not (self.prefill_workers or self.decode_workers):
            return self.workers
        return (self.prefill_workers or 1) + (self.decode_workers or 1)
