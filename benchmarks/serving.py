"""Measures OpenAI-compatible servers in turn, beside the machine's ceilings.

    python benchmarks/serving.py http://127.0.0.1:8000 [PEER_URL ...] [--only solo,stall | --ceilings]

Each workload runs on every server before the next, so that a ratio compares figures taken seconds
apart. Prompts are random token ids, which no prefix cache has seen. With --ceilings, the device's own
rate is measured just before and just after each run, and their mean is its ceiling.
"""

import argparse
import json
import random
import statistics
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise, product

import ceilings

from engine.models.config import read_spec
from engine.models.files import fetch_description
from engine.models.spec import ModelSpec
from twinpool.settings import DEFAULT_MODEL

Figures = dict[str, float]
SETTLE_S = 2  # Some servers keep their cores spinning for a while after their last request.


def fresh_prompt(tokens: int) -> list[int]:
    return random.choices(range(1000, 30_000), k=tokens)


def token_times(
    url: str, prompt: list[int], tokens: int, first: threading.Event | None = None
) -> list[float]:
    """Seconds from sending a greedy request to each of its tokens."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start, times = time.perf_counter(), []
    with urllib.request.urlopen(request, timeout=600) as response:
        for line in response:
            if b'"choices"' in line:
                times.append(time.perf_counter() - start)
                if first:
                    first.set()
    return times


def solo(url: str) -> Figures:
    times = token_times(url, fresh_prompt(32), 96)
    return {"solo, tokens/s": 95 / (times[-1] - times[0])}


def prefill(url: str) -> Figures:
    prompt = fresh_prompt(1024)
    cold, warm = (token_times(url, prompt, 1)[0] for _ in range(2))
    return {"prefill, tokens/s": 1024 / cold, "repeated prompt, times sooner": cold / warm}


def batch(url: str) -> Figures:
    start = time.perf_counter()
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda _: token_times(url, fresh_prompt(128), 64), range(16)))
    return {"batch, tokens/s": 16 * 64 / (time.perf_counter() - start)}


def stall(url: str) -> Figures:
    streaming = [threading.Event() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        streams = pool.map(lambda event: token_times(url, fresh_prompt(32), 160, event), streaming)
        for event in streaming:
            event.wait(600)
        (first_token,) = token_times(url, fresh_prompt(2048), 1)
        gap = max(later - earlier for times in streams for earlier, later in pairwise(times))
    return {"stall, longest gap, s": gap, "stall, first token, s": first_token}


WORKLOADS = {each.__name__: each for each in (solo, prefill, batch, stall)}


def beside_ceilings(url: str, spec: ModelSpec) -> Figures:
    def around(ceiling: Callable[[], float], workload: Callable[[str], Figures]) -> tuple[float, float]:
        before, rate, after = ceiling(), next(iter(workload(url).values())), ceiling()
        return rate, (before + after) / 2

    solo_rate, bytes_per_s = around(ceilings.memory_bytes_per_s, solo)
    prefill_rate, flop_per_s = around(ceilings.flop_per_s, prefill)
    return {
        "memory, GB/s": bytes_per_s / 1e9,
        "solo, share of it": solo_rate * ceilings.weight_bytes(spec) / bytes_per_s,
        "float32 matrix product, GFLOP/s": flop_per_s / 1e9,
        "prefill, share of it": prefill_rate / 1024 * ceilings.prefill_flop(spec, 1024) / flop_per_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("urls", nargs="+", metavar="URL")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--ceilings", action="store_true", help="solo and prefill as shares of the machine's")
    arguments = parser.parse_args()
    workloads: list[Callable[[str], Figures]] = [WORKLOADS[name] for name in arguments.only.split(",")]
    if arguments.ceilings:
        workloads = [partial(beside_ceilings, spec=read_spec(fetch_description(arguments.model)))]
    rows: dict[tuple[str, str], list[float]] = defaultdict(list)
    for url in arguments.urls:
        token_times(url, fresh_prompt(32), 8)
    for workload, url in product(workloads * arguments.rounds, arguments.urls):
        time.sleep(SETTLE_S)
        for name, value in workload(url).items():
            rows[url, name].append(value)
            if url != arguments.urls[0]:
                rows[f"first / {url}", name].append(rows[arguments.urls[0], name][-1] / value)
    for (source, name), values in sorted(rows.items(), key=lambda row: row[0][0]):
        print(
            f"{source:<32} {name:<34} {statistics.median(values):8.2f}  ({min(values):.2f} to "
            f"{max(values):.2f})"
        )


if __name__ == "__main__":
    main()
