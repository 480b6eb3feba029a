"""Fits the planner's surfaces to NVIDIA's tables of operator times, and checks steps at sizes left out.

    pip install pyarrow && pip download --no-deps aiconfigurator-core==0.12.0
    python -m benchmarks.fit_prices aiconfigurator_core-*.whl [--configs FOLDER]

It rewrites twinpool/planning/prices/fitted.json. FOLDER has the config.json files that the check needs, as
`OWNER--NAME_config.json`; without it the check is of the built-in shapes alone.
"""

import argparse
import json
import zipfile
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet

from cluster.protocol.messages import StepTimed
from engine.distributed.parallel import Parallel
from engine.models.config import built_in_spec, spec_of
from engine.models.spec import ModelSpec, StoredQuantization
from twinpool.planning.prices.calls import StepCalls
from twinpool.planning.prices.gpus import FITTED_FILE, GPUS, Gpu
from twinpool.planning.prices.operators import COLLECTIVES, DATA_TYPES, OPERATORS, Call
from twinpool.planning.prices.steps import evenly_loaded, rank_prices

CREDIT = (
    "Fitted to the operator times in NVIDIA's aiconfigurator-core 0.12.0 (Apache-2.0), which are of vLLM's, "
    "SGLang's, TensorRT-LLM's and NCCL's kernels, by `python -m benchmarks.fit_prices`."
)
LEFT_OUT = (8, 64, 512, 4096)  # Tokens or streams. Sizes within 5% of these are left out too.
# What a difference of each order costs a surface, against an error in one entry.
ROUGHNESS = {(1, 0): 0.01, (0, 1): 0.001, (1, 1): 0.1, (2, 0): 0.05}
VLLM = "vllm/0.24.0"
# For each GPU: its folder, and the engines that its tables are of where that is not VLLM.
SOURCES = {
    "a100": ("a100_sxm", {"gemm": "trtllm/1.0.0", "moe": "sglang/0.5.10", "attention": "vllm/0.14.0",
        "mla": "trtllm/1.0.0", "linear_attention": "sglang/0.5.10", "comm": "nccl/2.27.3"}),
    "l40s": ("l40s", {"mla": "trtllm/1.0.0", "comm": "nccl/2.27.3"}),
    **{gpu: (f"{gpu}_sxm", {"mla": "trtllm/1.3.0rc20", "comm": "nccl/2.29.2"})
        for gpu in ("h100", "h200", "b200")},
}  # fmt: skip
TYPE_NAMES = {"half": "bfloat16", "int8_wo": "int8", "int4_wo": "int4", "w4a16_mxfp4": "int4"}

Table = tuple[np.ndarray, np.ndarray]  # A row of sizes for each time, and the times in seconds.


def read_tables(wheel: zipfile.ZipFile, gpu: str) -> dict[tuple[str, str], Table]:
    """By operator and data type, with the sizes in the order that the operator takes them."""
    folder, engines = SOURCES[gpu]
    tables = {}

    def read(kind: str, name: str, engine: str = VLLM) -> dict[str, np.ndarray]:
        path = f"{folder}/{kind}/{engines.get(kind, engine)}/{name}_perf.parquet"
        table = pyarrow.parquet.read_table(wheel.open(f"aiconfigurator_core/systems/data/{path}")).to_pydict()
        return defaultdict(int, {column: np.array(values) for column, values in table.items()})

    def add(operator: str, t: dict, types: str | None, wanted: np.ndarray, *sizes: np.ndarray) -> None:
        names = np.array([TYPE_NAMES.get(each, each) for each in t[types]]) if types else "bfloat16"
        for name in DATA_TYPES:
            if (rows := wanted & (names == name) & (t["latency"] > 0)).any():
                tables[operator, name] = np.stack(sizes, 1).astype(float)[rows], t["latency"][rows] / 1000

    # vLLM's products with a scale for each block take 60 to 340 microseconds however small they are.
    for engine, by_block in ((VLLM, False), ("trtllm/1.3.0rc20", True)):
        t = read("gemm", "gemm", engine)
        padded = (t["m"] % 8 == 0) | (4 % t["m"] == 0)  # As the steps that graphs run are.
        wanted = padded & (np.minimum(t["n"], t["k"]) >= 128) & ((t["gemm_dtype"] == "fp8_block") == by_block)
        add("product", t, "gemm_dtype", wanted, t["m"], t["n"], t["k"])
    t = read("moe", "moe")
    sizes = (
        t["num_tokens"],
        t["hidden_size"],
        t["inter_size"] / t["moe_tp_size"],
        t["topk"],
        t["num_experts"],
    )
    one_way = (np.minimum(t["moe_tp_size"], t["moe_ep_size"]) == 1) & (t["moe_ep_size"] <= 64)
    add(
        "experts", t, "moe_dtype", one_way & (t["distribution"] == "power_law_1.01"), *sizes, t["moe_ep_size"]
    )
    for kind, operator, heads in (
        ("attention", "attention", ("num_heads", "num_key_value_heads", "head_dim")),
        ("mla", "latent", ("num_heads",)),
    ):
        t = read(kind, f"generation_{kind}")
        wanted = (t["window_size"] == 0) & (t["step"] > 60) & (t["head_dim"] <= 256)
        add(
            f"decode_{operator}",
            t,
            "kv_cache_dtype",
            wanted,
            t["batch_size"],
            t["step"] + 1,
            *map(t.get, heads),
        )
        t = read(kind, f"context_{kind}")
        wanted = (t["window_size"] == 0) & (t["batch_size"] == 1) & (t["head_dim"] <= 256)
        add(f"prefill_{operator}", t, "kv_cache_dtype", wanted, t["isl"], t["isl"], *map(t.get, heads))
    t = read("linear_attention", "gdn")
    values = t["num_v_heads"] * t["head_k_dim"] * t["head_v_dim"]
    add("decode_state", t, None, np.char.startswith(t["kernel_source"], "fused"), t["batch_size"], values)
    wanted = np.char.startswith(t["kernel_source"], "chunk") & (t["batch_size"] == 1)
    add("prefill_state", t, None, wanted, t["seq_len"], values)
    t = read("comm", "nccl")
    for name in COLLECTIVES:
        wanted = (t["op_name"] == name) & (t["nccl_dtype"] == "half")
        add(name, t, "nccl_dtype", wanted, t["message_size"], t["num_gpus"])
    return tables


def fit(gpu: Gpu, operator: str, data_type: str, table: Table) -> list:
    """Smooth surfaces whose sum is the logarithm of the measured time over the ceiling's."""
    sizes, seconds = table
    # A collective's first size is tokens times a hidden size, which is mostly near 4,096.
    tokens = sizes[:, 0] / (4096 if operator in COLLECTIVES else 1)
    kept = np.abs(tokens[:, None] / LEFT_OUT - 1).min(1) > 0.05
    value_bytes, rate = DATA_TYPES[data_type]
    least_s, places = gpu.ceiling(OPERATORS[operator](value_bytes, *sizes[kept].T), rate)
    grids, cells, shares = [], [], []
    for place in places:
        at = np.stack(np.broadcast_arrays(*place), 1)
        first = np.floor(at.min(0)).astype(int)
        shape = np.ceil(at.max(0)).astype(int) - first + 1
        grid = sum(each.size for _, each in grids) + np.arange(shape.prod()).reshape(shape)
        grids.append((first, grid))
        for corner in np.ndindex(2, 2):
            knot = np.floor(at - first).astype(int) + corner
            cells.append(grid[*np.minimum(knot, shape - 1).T])
            shares.append((1 - np.abs(at - first - knot)).prod(1))
    cells, shares, count = np.stack(cells, 1), np.stack(shares, 1), grids[-1][1].max() + 1
    penalty = 1e-4 * np.eye(count)
    for _, grid in grids:
        units = np.eye(grid.size).reshape(*grid.shape, -1)
        for (along_rows, along_columns), weight in ROUGHNESS.items():
            changes = np.diff(np.diff(units, along_rows, 0), along_columns, 1).reshape(-1, grid.size)
            penalty[np.ix_(grid.ravel(), grid.ravel())] += weight * changes.T @ changes
    wanted, weights = np.log(seconds[kept] / least_s), np.ones(len(cells))
    pairs = (count * cells[:, :, None] + cells[:, None]).ravel()
    for _ in range(4):  # Weighted least squares, since a few entries are several times their neighbours.
        weighted = weights[:, None] * shares
        normal = np.bincount(pairs, (weighted[:, :, None] * shares[:, None]).ravel(), count**2)
        sums = np.bincount(cells.ravel(), (weighted * wanted[:, None]).ravel(), count)
        heights = np.linalg.solve(normal.reshape(count, count) + penalty, sums)
        weights = 1 / np.maximum(1, np.abs((heights[cells] * shares).sum(1) - wanted) / 0.1)
    return [(*first.tolist(), np.rint(100 * heights[grid]).astype(int).tolist()) for first, grid in grids]


def looked_up(tables: dict, call: Call) -> float:
    """A call's time by the tables, or NaN. Only a matrix's or a message's size is interpolated."""
    if (call.operator, call.data_type) not in tables:
        return np.nan
    sizes, seconds = tables[call.operator, call.data_type]
    loose = (1, 2) if call.operator == "product" else (0,) if call.operator in COLLECTIVES else ()

    def between(rows: np.ndarray, columns: tuple[int, ...]) -> float:
        if not columns:
            return np.median(seconds[rows]) if len(rows) else np.nan
        have, wanted = np.unique(sizes[rows, columns[0]]), call.sizes[columns[0]]
        near = [*have[have < wanted][-1:], *have[have >= wanted][:1]]
        times = [between(rows[sizes[rows, columns[0]] == each], columns[1:]) for each in near]
        return np.interp(wanted, near, times) * max(1, wanted / have[-1]) if near else np.nan

    exact = [column for column in range(len(call.sizes)) if column not in loose]
    return call.times * between(np.flatnonzero((sizes[:, exact] == np.take(call.sizes, exact)).all(1)), loose)


def cases(configs: Path | None) -> list[tuple[ModelSpec, Parallel, str]]:
    @cache
    def model(name: str) -> ModelSpec:
        return spec_of(json.loads((configs / f"{name}_config.json").read_bytes()))

    small, large = built_in_spec("llama-3.1-8b"), built_in_spec("llama-3.1-70b")
    dense = [(small, Parallel(1)), (small, Parallel(2)), (large, Parallel(4)), (large, Parallel(8))]
    found = [(*each, "none") for each in dense] + [
        (replace(spec, fp8_kv=True), shape, "fp8") for spec, shape in dense
    ]
    if configs:
        shapes = (Parallel(8), Parallel(8, expert=True), Parallel(8, expert=True, data=True))
        deepseek = replace(model("deepseek-ai--DeepSeek-V3"), quantized=StoredQuantization("fp8", 8, 8))
        found += [
            (spec, shape, "none") for spec in (model("Qwen--Qwen3-235B-A22B"), deepseek) for shape in shapes
        ]
        found += [(model("Qwen--Qwen3-30B-A3B"), Parallel(1), "none")]
    return found


def check(gpu: Gpu, tables: dict, calls: StepCalls) -> list[float]:
    """The simulator's price over the tables' sum, for steps whose tokens and streams were left out."""
    prices = evenly_loaded(*rank_prices(calls, gpu, np.inf), calls.parallel.data_ranks)
    shapes = [[(context - 1, 1)] * streams for streams in LEFT_OUT[:3] for context in (512, 1024, 4096)]
    shapes += [[(0, tokens)] for tokens in LEFT_OUT[1:]]
    ratios = [
        prices.of(StepTimed.of(shape, 0)) / sum(looked_up(tables, call) for call in calls.of(shape))
        for shape in shapes
    ]
    return [each for each in ratios if not np.isnan(each)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("wheel", type=zipfile.ZipFile)
    parser.add_argument("--configs", type=Path)
    options = parser.parse_args()
    tables = {name: read_tables(options.wheel, name) for name in GPUS}
    fitted = {
        name: {" ".join(key): fit(gpu, *key, table) for key, table in tables[name].items()}
        for name, gpu in GPUS.items()
    }
    text = json.dumps({"credit": CREDIT, "gpus": fitted}, separators=(",", ":"))
    FITTED_FILE.write_text(text.replace(']],"', ']],\n"') + "\n")
    print("| GPU | Steps | Within 10% | Median error | Largest |")
    steps, every = [StepCalls(*case) for case in cases(options.configs)], []
    for name, gpu in GPUS.items():
        every += (ratios := [each for calls in steps for each in check(gpu, tables[name], calls)])
        print(row(gpu.name, ratios))
    print(row("All", every))


def row(name: str, ratios: list[float]) -> str:
    errors = np.abs(np.array(ratios) - 1)
    figures = f"{np.mean(errors <= 0.1):.1%} | {np.median(errors):.1%} | {errors.max():.0%}"
    return f"| {name} | {len(errors)} | {figures} |"


if __name__ == "__main__":
    main()
