"""What an image of many tiles does to four streams, and what a later turn about it saves.

python -m benchmarks.images MODEL [FLAGS]
"""

import base64
import io
import json
import os
import sys
import threading
import time
import urllib.request
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from PIL import Image

from benchmarks.race import spread, warm
from benchmarks.servers import twinpool_command
from benchmarks.workloads import fresh_prompt
from twinpool.bench.report import table

ITL_SLO_MS, STREAMS, ROUNDS = 500, 4, 3


def fresh_question() -> dict[str, Any]:
    """About a square picture, of which no tile has been seen."""
    Image.frombytes("RGB", (32, 32), os.urandom(3072)).resize((1024, 1024)).save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe it."}]
    return {"role": "user", "content": parts}


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return urllib.request.urlopen(request, timeout=600)


def ttft_s(url: str, *messages: dict[str, Any]) -> float:
    start = time.perf_counter()
    with post(f"{url}/v1/chat/completions", {"messages": messages, "max_tokens": 1}) as response:
        response.read()
    return time.perf_counter() - start


def beside_streams(url: str) -> tuple[float, float]:
    """The TTFT, and the streams' longest ITL meanwhile."""
    running, done = threading.Barrier(STREAMS + 1), threading.Event()

    def longest_itl_s(_: int) -> float:
        body, times = {"prompt": fresh_prompt(32), "max_tokens": 4000, "ignore_eos": True, "stream": True}, []
        with post(f"{url}/v1/completions", body) as response:
            for _ in filter(bytes.strip, response):
                times.append(time.perf_counter())
                if len(times) == 1:
                    running.wait()
                if done.is_set():
                    break
        return max(later - earlier for earlier, later in pairwise(times[1:]))

    with ThreadPoolExecutor(STREAMS) as pool:
        gaps = pool.map(longest_itl_s, range(STREAMS))
        running.wait()
        seconds = ttft_s(url, fresh_question())
        done.set()
        return seconds, max(gaps)


def main(model: str, flags: str = "") -> None:
    found = defaultdict[str, list[float]](list)
    with warm(twinpool_command(model, f"--itl-slo-ms {ITL_SLO_MS} {flags}")) as url:
        for _ in range(ROUNDS):
            idle_s = ttft_s(url, question := fresh_question())
            later_s = ttft_s(
                url, question, {"role": "assistant", "content": "Noise."}, {"role": "user", "content": "Why?"}
            )
            busy_s, itl_s = beside_streams(url)
            found["TTFT when idle, s"].append(idle_s)
            found["TTFT beside streams, to that"].append(busy_s / idle_s)
            found["their longest ITL, to the SLO"].append(1000 * itl_s / ITL_SLO_MS)
            found["a later turn, times sooner"].append(idle_s / later_s)
    print(table([["", "median (range)"], *([name, spread(each, 2)] for name, each in found.items())]))


if __name__ == "__main__":
    main(*sys.argv[1:])
