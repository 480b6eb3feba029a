"""How much sooner a first token comes from the disk, after a restart and from a peer, on real servers.

python -m benchmarks.tiers MODEL [FLAGS]
"""

import json
import os
import signal
import sys
import tempfile
import time
import urllib.request
from typing import Any

from benchmarks.race import warm
from benchmarks.servers import twinpool_command
from benchmarks.workloads import fresh_prompt
from twinpool.bench.report import table

PROMPT_TOKENS = 2048
SMALL = "--max-model-len 2080 --max-batch-total-tokens 2080"


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(url, data) as reply:
        return json.load(reply)


def ask(url: str, prompt: list[int]) -> tuple[float, Any, str]:
    """Its TTFT, its answer with the logprobs, and the tiers that its KV came from."""
    time.sleep(1)  # For the copies of the request before.
    before, body = (
        call(f"{url}/v1/cluster")["cache_hit_tokens"],
        {"prompt": prompt, "temperature": 0, "logprobs": 5},
    )
    start = time.perf_counter()
    call(f"{url}/v1/completions", body | {"max_tokens": 1})
    ttft_s, after = time.perf_counter() - start, call(f"{url}/v1/cluster")["cache_hit_tokens"]
    answer = call(f"{url}/v1/completions", body | {"max_tokens": 16})["choices"]
    return (
        ttft_s,
        answer,
        ", ".join(f"{tier} {after[tier] - n}" for tier, n in before.items() if after[tier] > n),
    )


def replace_prefill_worker(url: str) -> None:
    def worker() -> Any:
        return next(each for each in call(f"{url}/v1/cluster")["workers"] if each["role"] == "prefill")

    os.kill(worker()["pid"], signal.SIGKILL)
    while not ((now := worker())["restarts"] and now["links"]):
        time.sleep(0.1)


def main(model: str, flags: str = "") -> None:
    prompt, found = fresh_prompt(PROMPT_TOKENS), {}
    with tempfile.TemporaryDirectory() as disk:
        command = twinpool_command(model, f"{SMALL} --kv-disk-path {disk} {flags}")
        with warm(command) as url:
            computed = ask(url, prompt)
            ask(url, fresh_prompt(PROMPT_TOKENS))
            found["pushed out of the pool"] = (computed, ask(url, prompt))
            for _ in range(5):
                call(f"{url}/v1/completions", {"prompt": fresh_prompt(PROMPT_TOKENS), "max_tokens": 1})
            found["and out of host memory"] = (computed, ask(url, prompt))
        with warm(command) as url:
            found["after a restart"] = (computed, ask(url, prompt))
    pools = "--mode disaggregated --launcher local --kv-offload-gib 1"
    with warm(twinpool_command(model, f"{SMALL} {pools} {flags}")) as url:
        computed = ask(url, prompt)
        replace_prefill_worker(url)
        found["held only by the decode worker"] = (computed, ask(url, prompt))
    rows = [["the prompt", "KV from", "TTFT, ms", "computed", "times sooner", "same to the bit"]]
    for name, ((cold_s, expected, _), (ttft_s, answer, tiers)) in found.items():
        times = [f"{1000 * ttft_s:,.0f}", f"{1000 * cold_s:,.0f}", f"{cold_s / ttft_s:.1f}"]
        rows.append([name, tiers, *times, str(answer == expected)])
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
