"""Fixed workloads for any OpenAI-compatible server. Each takes its URL, and gives figures by name."""

import json
import random
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

Figures = dict[str, float]

PASSAGE = (
    "The harbour office opens at seven, when the first ferry leaves for the islands. Pilots sign a ledger "
    "there, collect the tide table, and learn which berths are free. In winter the northern channel is "
    "closed to boats that draw more than three metres, because storms move the sandbanks faster than "
    "anyone can chart them. Fuel is sold at the end of the stone pier, and fresh water beside the old "
    "crane. Visitors may stay two nights without paying, provided that they keep clear of the lifeboat's "
    "slipway and leave a telephone number with the clerk. After that the fee depends on length, and is "
    "doubled during the August regatta."
)


def fresh_prompt(tokens: int) -> list[int]:
    """Random token ids, which no prefix cache has seen."""
    return random.choices(range(1000, 30_000), k=tokens)


def token_times(
    url: str,
    prompt: list[int] | str,
    tokens: int,
    first: threading.Event | None = None,
    model: str | None = None,
) -> list[float]:
    """Seconds from sending a greedy request to each event of its stream."""
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    body |= {"stream_options": {"include_usage": True}} | ({"model": model} if model else {})
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    start, times, usage = time.perf_counter(), [], {}
    with urllib.request.urlopen(request, timeout=600) as response:
        for line in response:
            event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            usage = event.get("usage") or usage
            if event.get("choices"):
                times.append(time.perf_counter() - start)
                if first:
                    first.set()
    if usage.get("completion_tokens") != tokens:
        raise RuntimeError(f"asked {url} for {tokens} tokens, and it counted {usage}")
    return times


def _stream_rate(url: str, prompt: list[int] | str) -> float:
    times = token_times(url, prompt, 96)
    return 95 / (times[-1] - times[0])


def solo(url: str) -> Figures:
    return {"solo, tokens/s": _stream_rate(url, fresh_prompt(32))}


def long(url: str) -> Figures:
    """The same prompt in every round, so that only the first waits for its prefill."""
    prompt = random.Random(0).choices(range(1000, 30_000), k=6000)
    return {"6,000 tokens of context, tokens/s": _stream_rate(url, prompt)}


def prefill(url: str) -> Figures:
    return {"prefill, tokens/s": 1024 / token_times(url, fresh_prompt(1024), 1)[0]}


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
        first_token = token_times(url, fresh_prompt(2048), 1)[0]
        gap = max(later - earlier for times in streams for earlier, later in pairwise(times))
    return {"stall, longest gap, ms": 1000 * gap, "stall, first token, ms": 1000 * first_token}


def copying(url: str) -> Figures:
    prompt = f"A notice:\n{PASSAGE}\n\nThe same notice again:\nThe harbour office"
    return {"copying, tokens/s": _stream_rate(url, prompt)}


def writing(url: str) -> Figures:
    prompt = "<|im_start|>user\nExplain how a rainbow forms.<|im_end|>\n<|im_start|>assistant\n"
    return {"writing, tokens/s": _stream_rate(url, prompt)}


WORKLOADS = {each.__name__: each for each in (solo, long, prefill, batch, stall, copying, writing)}
