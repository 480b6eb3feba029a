"""A GPU: its ceilings, and fitted surfaces that say how near each operator comes to them."""

import json
import math
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import yaml
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from engine.errors import SetupError, first_line
from twinpool.planning.prices.operators import COLLECTIVES, DATA_TYPES, OPERATORS, Call, Size, Work

FITTED_FILE = Path(__file__).with_name("fitted.json")
GPUS_PER_NODE = 8
# Bytes a second, each way, for one GPU: InfiniBand at 400 Gb/s, Ethernet at 100, PCIe 4.0 x16.
LINKS = {"pcie": 32e9, "infiniband": 50e9, "ethernet": 12.5e9}
LINK_EFFICIENCY = 0.7  # Assumed, for hand-offs and between nodes.
_LAUNCH_S = 3e-6
_NODE_LATENCY_S = 1.5e-5  # Assumed, of a ring's pass through each further node.

# The powers of two at which its rows and its columns begin, and at each a factor's logarithm in hundredths.
Surface = tuple[int, int, list[list[int]]]


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    bytes_per_s: float
    flops: float  # Dense, in 16 bits.
    link_bytes_per_s: float  # Each way, within a node.
    like: str  # Whose surfaces it has.

    def ceiling(self, work: Work, rate: float) -> tuple[Size, list[tuple[Size, Size]]]:
        """The least time that the work could take, and its place on each surface."""
        memory_s, flops_s = work.memory_bytes / self.bytes_per_s, work.flops / (rate * self.flops)
        least_s = _LAUNCH_S + np.hypot(memory_s, flops_s) + work.link_bytes / self.link_bytes_per_s
        axes = [(least_s, (flops_s + _LAUNCH_S) / (memory_s + _LAUNCH_S)), *work.axes]
        return least_s, [(np.log2(row), np.log2(column)) for row, column in axes]

    def seconds(self, calls: list[Call], network_bytes_per_s: float = math.inf) -> float:
        return sum(call.times * self._call_s(call, network_bytes_per_s) for call in calls)

    def is_measured(self, operator: str, data_type: str) -> bool:
        return f"{operator} {data_type}" in _fitted()[self.like]

    def _call_s(self, call: Call, network_bytes_per_s: float) -> float:
        """The tables end at one node. Beyond it, rings are assumed to use every GPU's network port."""
        if call.operator not in COLLECTIVES or call.sizes[1] <= GPUS_PER_NODE:
            return self._fitted_s(call)
        values, ranks = call.sizes
        moved = OPERATORS[call.operator](DATA_TYPES[call.data_type].value_bytes, values, ranks).link_bytes
        as_much_on_one_node = (values * (1 - 1 / ranks) / (1 - 1 / GPUS_PER_NODE), GPUS_PER_NODE)
        within_s = self._fitted_s(call._replace(sizes=as_much_on_one_node))
        passes = (2 if call.operator == "all_reduce" else 1) * (ranks / GPUS_PER_NODE - 1)
        return max(within_s, moved / (GPUS_PER_NODE * network_bytes_per_s)) + passes * _NODE_LATENCY_S

    def _fitted_s(self, call: Call) -> float:
        """A type with no table is priced as narrow values that are widened to 16 bits."""
        priced_as = call.data_type if self.is_measured(call.operator, call.data_type) else "bfloat16"
        like = self.like if self.is_measured(call.operator, priced_as) else "h100"
        work = OPERATORS[call.operator](DATA_TYPES[call.data_type].value_bytes, *call.sizes)
        least_s, places = self.ceiling(work, DATA_TYPES[priced_as].rate)
        surfaces = zip(_fitted()[like][f"{call.operator} {priced_as}"], places, strict=True)
        return float(least_s * math.exp(sum(_height(surface, *at) for surface, at in surfaces) / 100))


GPUS = {
    "a100": Gpu("A100 80GB SXM", 80, 2039e9, 312e12, 300e9, "a100"),
    "l40s": Gpu("L40S", 45, 864e9, 362e12, LINKS["pcie"], "l40s"),
    "h100": Gpu("H100 SXM", 79.6, 3350e9, 989e12, 450e9, "h100"),
    "h200": Gpu("H200 SXM", 140.4, 4800e9, 989e12, 450e9, "h200"),
    "b200": Gpu("B200 SXM", 179, 7700e9, 2250e12, 900e9, "b200"),
}

_Figure = Annotated[float, Field(ge=1, le=1e6)]


class _GpuFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format: Literal[1] = 1
    name: Annotated[str, StringConstraints(pattern=r"^[\w .+/()-]{1,60}$")]
    like: Annotated[str, StringConstraints(to_lower=True, pattern=f"(?i)^({'|'.join(GPUS)})$")]
    memory_gib: _Figure
    memory_gb_per_s: _Figure
    tflops: _Figure
    link_gb_per_s: _Figure


def gpu_named(hardware: str) -> Gpu:
    """One of `GPUS`, or the one that a file describes."""
    if hardware.lower() in GPUS:
        return GPUS[hardware.lower()]
    try:
        given = _GpuFile.model_validate(yaml.safe_load(Path(hardware).read_bytes()))
    except OSError as error:
        raise SetupError(
            f"--hardware takes {', '.join(GPUS)} or a file, and {hardware} cannot be read: {error.strerror}"
        ) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise SetupError(f"{hardware} is not YAML: {first_line(error)}") from None
    except ValidationError as invalid:
        faults = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in invalid.errors())
        raise SetupError(f"{hardware} does not describe a GPU; {'; '.join(faults)}") from None
    speeds = (1e9 * given.memory_gb_per_s, 1e12 * given.tflops, 1e9 * given.link_gb_per_s)
    return Gpu(given.name, given.memory_gib, *speeds, given.like)


def link_bytes_per_s(link: str, gpu: Gpu = GPUS["h100"]) -> float:
    """The speed that a link is assumed to reach. `nvlink` is the GPU's own generation."""
    if link == "nvlink" and gpu.link_bytes_per_s <= 2 * LINKS["pcie"]:
        raise SetupError(f"the {gpu.name} has no NVLink; use --link pcie")
    return LINK_EFFICIENCY * LINKS.get(link, gpu.link_bytes_per_s)


def _height(surface: Surface, row: float, column: float) -> float:
    """Bilinear within the surface, and level beyond its edges."""
    first_row, first_column, rows = surface
    row = min(max(row - first_row, 0), len(rows) - 1)
    near = [
        np.interp(column - first_column, range(len(each)), each) for each in rows[int(row) : int(row) + 2]
    ]
    return float(near[0] + (near[-1] - near[0]) * (row % 1))


@cache
def _fitted() -> dict[str, dict[str, list[Surface]]]:
    surfaces: dict[str, dict[str, list[Surface]]] = json.loads(FITTED_FILE.read_bytes())["gpus"]
    return surfaces
