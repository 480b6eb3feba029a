"""One tenant offers ten times the capacity. Does another, within its share, still meet the SLOs?

    python -m benchmarks.tenants [FLAG ...]

The worker has one thread, and leaves a core to the front end and this client. The same load is also sent
under a single key, where the server cannot tell the two apart.
"""

import asyncio
import random
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import aiohttp

from tests.support.server import Server
from twinpool.settings.declaration import DEFAULT_MODEL

TTFT_SLO_S, ITL_SLO_S = 3.0, 0.25
PROMPT_TOKENS, OUTPUT_TOKENS = 48, 16
FLOOD, MODEST = 10, 0.35  # Of the capacity. Each tenant's share is a half.
TENANTS = "tenants: {flood: {keys: flood}, modest: {keys: modest}}"


async def ask(session: aiohttp.ClientSession, key: str) -> str:
    prompt = random.choices(range(1000, 30_000), k=PROMPT_TOKENS)
    body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "stream": True}
    sent_s = time.perf_counter()
    async with session.post("/v1/completions", json=body, headers={"X-Api-Key": key}) as response:
        if response.status != 200:
            return str(response.status)
        times_s = [time.perf_counter() async for line in response.content if line.startswith(b"data: {")]
    longest_itl_s = max(after - before for before, after in pairwise(times_s))
    if times_s[0] - sent_s > TTFT_SLO_S:
        return "missed TTFT"
    return "met" if longest_itl_s <= ITL_SLO_S else "missed ITL"


async def capacity(session: aiohttp.ClientSession, seconds: float) -> float:
    """Requests a second that are served while the queue is never empty."""
    began_s = time.perf_counter()
    outcomes = await offer(session, "flood", 20, seconds)
    return (outcomes.total() - outcomes["429"]) / (time.perf_counter() - began_s)


async def offer(session: aiohttp.ClientSession, key: str, rate: float, seconds: float) -> Counter[str]:
    tasks, due_s = [], time.perf_counter()
    end_s = due_s + seconds
    while (due_s := due_s + random.expovariate(rate)) < end_s:
        await asyncio.sleep(due_s - time.perf_counter())
        tasks.append(asyncio.create_task(ask(session, key)))
    return Counter(await asyncio.gather(*tasks))


async def run(url: str) -> list[str]:
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        rate = await capacity(session, 12)
        lines = [f"capacity: {rate:.1f} requests a second"]
        for title, key, seconds in (("two tenants", "modest", 60), ("one key", "flood", 15)):
            flood, modest = await asyncio.gather(
                offer(session, "flood", FLOOD * rate, seconds), offer(session, key, MODEST * rate, seconds)
            )
            share = modest["met"] / modest.total()
            lines.append(
                f"{title}: {share:.1%} of the modest load met both SLOs, {dict(modest)}; flood {dict(flood)}"
            )
        return lines


def main() -> None:
    random.seed(0)
    slos = ["--ttft-slo-ms", 1000 * TTFT_SLO_S, "--itl-slo-ms", 1000 * ITL_SLO_S]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "tenants.yaml").write_text(TENANTS)
        with Server(
            DEFAULT_MODEL,
            "--cpu-threads",
            1,
            "--tenants-file",
            file,
            "--no-log-requests",
            *slos,
            *sys.argv[1:],
        ) as server:
            lines = asyncio.run(run(server.url))
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
