"""Kills, freezes and drains the workers of a 2+2 cluster under load, and checks every answer.

    python -m benchmarks.chaos [MODEL] [--requests 1000] [--faults 30] [flags for `twinpool serve`]

A fifth of the clients leave early. Each other answer must equal, in tokens and in logprobs, the one that
the same cluster gave before the first fault. It starts the server itself, on loopback.

With `--front-ends 2`, every second fault kills or freezes the controller, or kills a front end. A client
whose own front end is killed tries again.
"""

import argparse
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil

from tests.support.server import Server, wait_until
from twinpool.settings.declaration import DEFAULT_MODEL

CLIENTS, DISTINCT = 8, 60
MOST_GROWTH_MIB = 25
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)


def make_request(seed: int) -> dict:
    rng = random.Random(seed)
    sampled = {"temperature": 1, "seed": seed, "top_p": 0.9}
    kind = rng.choice([{}, {}, sampled, sampled | {"n": 2, "frequency_penalty": 0.5}, {"echo": True}])
    prompt = rng.choices(range(3, 250), k=rng.choice([5, 20, 40, 90]))
    return {"prompt": prompt, "max_tokens": rng.randint(2, 40), **kind}


def answer(
    server: Server, request: dict, salt: str, leave_after: int | None = None, gaps: list | None = None
) -> list:
    """A salt of its own makes each request compute and transfer its whole prompt."""
    seen, last_s = [], None
    with server.complete(**request, stream=True, cache_salt=salt) as stream:
        while len(seen) != leave_after and (chunk := next(stream, None)):
            (choice,) = chunk.choices
            seen.append((choice.index, choice.token_ids, choice.logprobs.token_logprobs))
            if last_s and gaps is not None:
                gaps.append((last_s, time.monotonic()))
            last_s = time.monotonic()
    return sorted(seen, key=lambda each: each[0])


def hit_a_worker(server: Server, rng: random.Random, turn: int) -> str:
    victim = rng.choice(ready_workers(server))
    os.kill(victim["pid"], number := SIGNALS[turn % len(SIGNALS)])
    wait_until(lambda: victim["pid"] not in [each["pid"] for each in server.workers()])
    return number.name


def hit_the_server(server: Server, turn: int, outages: list) -> str:
    """Adds to `outages` when a lost controller was noticed, and when its successor had run for 3 s."""
    before = server.cluster()
    if turn % 3 == 2:
        os.kill(before["front_ends"][0]["pid"], signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(before["front_ends"][0]["pid"]))
        wait_until(
            lambda: (
                len(
                    {each["pid"] for each in server.cluster()["front_ends"]}
                    - {before["front_ends"][0]["pid"]}
                )
                == len(before["front_ends"])
            )
        )
        return "front end SIGKILL"
    os.kill(pid := before["controller"]["pid"], number := SIGNALS[turn % 3])
    wait_until(lambda: not psutil.pid_exists(pid))
    noticed_s = time.monotonic()
    wait_until(lambda: server.cluster()["controller"]["pid"] != pid)
    time.sleep(3)
    outages.append((noticed_s, time.monotonic()))
    assert [each["pid"] for each in server.workers()] == [each["pid"] for each in before["workers"]]
    return f"controller {number.name}"


def ready_workers(server: Server) -> list[dict]:
    return [each for each in server.workers() if each["state"] == "ready"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--front-ends", type=int)
    arguments, flags = parser.parse_known_args()
    flags += [f"--front-ends={arguments.front_ends}"] if arguments.front_ends else []
    pools = ["--mode=disaggregated", "--workers=4", "--dtype=float32", "--chunked-prefill-size=32"]
    small = ["--max-batch-total-tokens=1024", "--max-model-len=256", "--no-log-requests"]
    rng, requests = random.Random(0), [make_request(seed) for seed in range(DISTINCT)]
    outcomes, faults, memory = Counter[str](), Counter[str](), []
    gaps, outages, retries, worker_faults, resumes = [], [], [], 0, 0
    # Requests are let through fault by fault, so that the load lasts until the last one.
    tickets, share = threading.Semaphore(0), -(-arguments.requests // arguments.faults)

    with Server(arguments.model, *pools, *small, *flags) as server, ThreadPoolExecutor(CLIENTS) as clients:
        expected = list(clients.map(lambda each: answer(server, each, "undisturbed"), requests))

        def client(number: int) -> None:
            tickets.acquire()
            leaves = number % 5 == 4
            arguments = (requests[number % DISTINCT], str(number), number % 7 if leaves else None, gaps)
            try:
                try:
                    got = answer(server, *arguments)
                except openai.APIConnectionError:
                    retries.append(time.monotonic())
                    got = answer(server, *arguments)
            except Exception as error:
                outcomes[f"failed: {error}"] += 1
            else:
                outcomes[
                    "left" if leaves else "equal" if got == expected[number % DISTINCT] else "differs"
                ] += 1

        started_s, running = time.monotonic(), clients.map(client, range(arguments.requests))
        try:
            for fault in range(arguments.faults):
                hits_server = bool(arguments.front_ends and fault % 2)
                wait_until(lambda least=3 + hits_server: len(ready_workers(server)) >= least, 180)
                tickets.release(share)
                wait_until(lambda: sum(each["running"] for each in server.workers()) >= 4, 180)
                time.sleep(rng.uniform(0, 0.3))
                if hits_server:
                    faults[hit_the_server(server, fault // 2, outages)] += 1
                else:
                    faults[hit_a_worker(server, rng, worker_faults)] += 1
                    worker_faults += 1
                resumes = max(resumes, server.cluster()["resumes"])  # A new controller counts from 0.
                wait_until(
                    lambda fault=fault: (
                        outcomes.total() >= min(share * (fault + 1), arguments.requests) - CLIENTS
                    ),
                    300,
                )
                memory.append(
                    psutil.Process(server.cluster()["front_ends"][0]["pid"]).memory_info().rss / 2**20
                )
        finally:
            tickets.release(arguments.requests)
        list(running)
        server.wait_until_ready(restarts=worker_faults)
        server.wait_until_clean()
        cluster, growth = server.cluster(), memory[-1] - memory[len(memory) // 4]
        workers_mib = [
            round(psutil.Process(each["pid"]).memory_info().rss / 2**20) for each in cluster["workers"]
        ]
        restarts = [each["restarts"] for each in cluster["workers"]]

    print(f"in {time.monotonic() - started_s:.0f} s: {dict(faults)}; restarts {restarts}")
    print(f"requests {dict(outcomes)}; resumes {cluster['resumes']}; transfers {cluster['kv_transfers']}")
    print(
        f"front end {memory[-1]:.0f} MiB, {growth:+.1f} over the last three quarters"
        f"; workers {workers_mib} MiB"
    )
    sound = set(outcomes) == {"equal", "left"} and resumes and not cluster["unplaced_requests"]
    if outages:
        pauses_s = [
            max(
                (
                    end_s - max(start_s, noticed_s)
                    for start_s, end_s in gaps
                    if noticed_s < end_s and start_s < over_s
                ),
                default=0,
            )
            for noticed_s, over_s in outages
        ]
        print(f"longest pause after each was noticed: {', '.join(f'{each:.1f}' for each in pauses_s)} s")
        print(f"{len(retries)} client(s) lost their front end, and tried again")
    sound = sound and len(retries) <= CLIENTS * faults["front end SIGKILL"]
    raise SystemExit(not (sound and sum(restarts) == worker_faults and growth < MOST_GROWTH_MIB))


if __name__ == "__main__":
    main()
