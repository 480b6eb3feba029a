"""The controller's CPU time at the load of 64 H100s, with workers and front ends that cost next to nothing.

    python -m benchmarks.controller [--mode disaggregated] [--rate 1600] [--profile]

The controller is the real one, in a process of its own. A second process plays 64 workers and 8 front ends
over real connections. Requests arrive at random, with the mean lengths of Azure's conversation trace, and
each asks to be screened. A worker steps 40 times a second and reports its gauges in every step. It also
reports each prompt's start, progress and cached prefixes, and as many evictions. Diverted tokens are counted
and not sent.
"""

import argparse
import asyncio
import cProfile
import dataclasses
import multiprocessing
import pstats
import random
import time
from collections import deque
from itertools import count

import psutil
import uvloop

from cluster import calls
from cluster.control.layout import Node
from cluster.controller.config import ApartConfig, ControllerConfig, TimeoutConfig, open_controller_port
from cluster.controller.controller import Controller
from cluster.protocol import messages as m
from cluster.protocol import wire
from cluster.protocol.joining import Join, Uplink
from cluster.protocol.worker_config import EngineConfig, ModelSource
from cluster.timeline import Timeline
from cluster.topology import TopologyConfig
from engine import collector
from engine.models.config import built_in_spec
from engine.scheduling.cost import CostModel
from engine.scheduling.kv.keys import marks_of, marks_up_to
from engine.scheduling.request import Request, Sample, Token
from kvtransfer import protocol as p
from tests.support.policy import ready

WORKERS, FRONT_ENDS, STEP_S = 64, 8, 0.025
PROMPT_TOKENS, SHARED_TOKENS, OUTPUT_TOKENS = 1155, 128, 213
WARM_UP_S, SECONDS, ROUNDS = 8, 4, 5
H100 = CostModel(step_s=0.006, sequence_s=1e-5, token_s=2.5e-5, context_s=5e-8, pair_s=1e-9, free_tokens=128)
KEY, SAMPLE = "k" * 16, Sample(1)


class Launcher:
    nodes_may_change = False

    def __init__(self, pipe):
        self._pipe = pipe

    def nodes(self):
        return [Node("here", "127.0.0.1", WORKERS, WORKERS, is_here=True)]

    def launch(self, ranks):
        self._pipe.send(ranks[0][0])

    def load(self, key):
        return b""

    def __getattr__(self, name):
        return lambda *arguments: None


def be_the_controller(pipe, mode, is_profiled):
    async def run():
        port, address = open_controller_port(launcher := Launcher(pipe))
        model = ModelSource("dummy", built_in_spec("llama-3.1-8b"))
        timeouts, apart = TimeoutConfig(600, 600, 0, ttft_slo_ms=2000), ApartConfig(address, KEY, "settings")
        config = ControllerConfig(
            TopologyConfig(mode, workers=WORKERS), model, EngineConfig(), timeouts, {}, apart
        )
        await Controller(launcher, port, config).start()
        collector.settle()
        await asyncio.sleep(WARM_UP_S)
        if is_profiled:
            with cProfile.Profile() as profile:
                await asyncio.sleep(SECONDS)
            pstats.Stats(profile).sort_stats("tottime").print_stats(40)
        await asyncio.Future()

    uvloop.run(run())


class Worker:
    def __init__(self, config):
        join = Join(config.controller_token, wire.COMMANDS.digest + wire.EVENTS.digest)
        self._uplink, self._steps = Uplink(config.controller_address, join, 600), count(random.randrange(40))
        self._prompts, self._granted, self._reserved = deque(), set(), {}
        self._starting, self._streams, self._cached = [], {}, deque()
        self.task = asyncio.create_task(self._uplink.follow(self._on_joined, 0))

    def _on_joined(self, connection):
        connection.start(wire.COMMANDS, wire.EVENTS, self._obey)
        roomy = ready(max_num_seqs=1024, kv_blocks=1 << 16, itl_slo_ms=50, max_batch_prefill_tokens=4096)
        capacity = dataclasses.replace(roomy.capacity, cost=H100, long_prompt_tokens=8192)
        connection.send(m.Hello(1))
        connection.send(dataclasses.replace(roomy, capacity=capacity, max_model_len=8192, itl_slo_ms=50))

    def _obey(self, commands):
        send = self._uplink.send
        for command in commands:
            match command:
                case m.Submit():
                    self._prompts.append([command, False])
                case m.Reserve(request, link_id):
                    self._reserved[request.id] = request
                    send(p.Grant(request.id, link_id, (0,)))
                case p.FirstToken(request_id):
                    send(p.Received(request_id, 1 << 27))
                    self._starting.append(self._reserved.pop(request_id))
                case m.Cancel(request_id):
                    self._streams.pop(request_id, None)
                case p.Connect(link_id):
                    send(p.LinkUp(link_id))

    def step(self):
        send, step = self._uplink.send, next(self._steps)
        send(m.Status(len(self._streams), len(self._prompts), step))
        while self._starting:
            self._begin_stream(self._starting.pop())
        for _ in range(len(self._prompts)):  # Each takes two steps.
            submit, has_begun = entry = self._prompts.popleft()
            request = submit.request
            if not has_begun:
                send(m.PrefillStarted(request.id))
                send(m.PrefillProgress(request.id, len(request.prompt) // 2))
                entry[1] = True
                self._prompts.append(entry)
            elif submit.link_id is None:
                self._begin_stream(request)
            else:
                self._cache(request)
                send(Token(request.id, SAMPLE))
                send(p.FirstToken(request.id, submit.link_id, 1, 1))
        if step % 20 == 0:
            send(m.Heartbeat())
        if step % 40 == 0:
            counts = tuple(step - since for since in self._streams.values())
            send(m.Generated(tuple(self._streams), counts))
            self._streams = dict.fromkeys(self._streams, step)
        self._step = step

    def _begin_stream(self, request):
        self._cache(request)
        self._uplink.send(Token(request.id, SAMPLE))
        self._streams[request.id] = self._step

    def _cache(self, request):
        self._cached.append(request.marks[4:])
        gone = self._cached.popleft() if len(self._cached) > 50 else ()
        self._uplink.send(m.Held(request.marks + gone, (1,) * len(request.marks) + (0,) * len(gone)))


class FrontEnd:
    refusals = 0

    def __init__(self, address, number):
        self.uplink = Uplink(address, Join(KEY, calls.CALLS.digest + calls.REPLIES.digest, "settings"), 600)
        self._name, self.is_serving, self.outcomes = str(number), asyncio.Event(), asyncio.Queue()
        self.task = asyncio.create_task(self.uplink.follow(self._on_joined, 0))

    def _on_joined(self, connection):
        connection.start(calls.REPLIES, calls.CALLS, self._hear)
        info = calls.FrontEndInfo(self._name, 0, "", "", "")
        connection.send(calls.Introduce(info, m.TokenPort("127.0.0.1:1", KEY * 2)))

    def _hear(self, replies):
        for reply in replies:
            if isinstance(reply, calls.Divert):
                close = calls.Close(reply.handle, OUTPUT_TOKENS, True)
                asyncio.get_running_loop().call_later((OUTPUT_TOKENS - 2) * STEP_S, self.uplink.send, close)
            elif isinstance(reply, calls.Screened):
                FrontEnd.refusals += bool(reply.refusal)
            elif isinstance(reply, calls.View) and reply.max_model_len:
                self.is_serving.set()
            elif isinstance(reply, calls.Outcome):
                self.outcomes.put_nowait(reply.snapshot)


async def step_forever(workers):
    """Each worker has a moment of its own in the cycle, so that the controller cannot read them together."""
    due_s = time.monotonic()
    while True:
        for first in range(25):
            for worker in workers[first::25]:
                worker.step()
            due_s += STEP_S / 25
            await asyncio.sleep(due_s - time.monotonic())


async def offer_forever(front_ends, rate):
    rng, due_s = random.Random(0), time.monotonic()
    shared, requests = tuple(rng.choices(range(128_000), k=SHARED_TOKENS)), []
    for _ in range(100):
        prompt = shared + tuple(
            rng.choices(range(128_000), k=rng.randint(1, 2 * (PROMPT_TOKENS - SHARED_TOKENS)))
        )
        request = Request(prompt, 1000)
        requests.append(
            dataclasses.replace(request, marks=marks_of(request, prompt, marks_up_to(len(prompt) - 1)))
        )
    for handle in count(1):
        request, now_s = rng.choice(requests), time.monotonic()
        marks = request.marks[:4] + tuple(mark ^ handle for mark in request.marks[4:])  # As if it were new.
        request, payer = dataclasses.replace(request, marks=marks), calls.Payer(str(handle % 4))
        call = calls.Generate(handle, request, Timeline(now_s), payer, may_refuse=True, sent_s=now_s)
        rng.choice(front_ends).uplink.send(call.packed())
        due_s += rng.expovariate(rate)
        if due_s > now_s:
            await asyncio.sleep(due_s - now_s)


async def measure(pipe, controller, rate):
    configs = [await asyncio.to_thread(pipe.recv) for _ in range(WORKERS)]
    workers = list(map(Worker, configs))
    front_ends = [FrontEnd(configs[0].controller_address, number) for number in range(FRONT_ENDS)]
    await asyncio.gather(*(each.is_serving.wait() for each in front_ends))
    collector.settle()
    tasks = [asyncio.create_task(job) for job in (step_forever(workers), offer_forever(front_ends, rate))]

    async def counters():
        front_ends[0].uplink.send(calls.Describe())
        snapshot = await front_ends[0].outcomes.get()
        totals, cpu_s = snapshot.totals, sum(controller.cpu_times()[:2])
        return snapshot.taken_s, cpu_s, totals.routes.total(), totals.routes["handoff"], totals.tokens.total()

    await asyncio.sleep(WARM_UP_S)
    before = await counters()
    for _ in range(ROUNDS):
        await asyncio.sleep(SECONDS)
        after = await counters()
        seconds, cpu_s, requests, handoffs, tokens = (b - a for a, b in zip(before, after, strict=True))
        print(
            f"{requests / seconds:,.0f} requests/s ({handoffs / requests:.0%} handed off) and "
            f"{tokens / seconds:,.0f} tokens/s: {cpu_s / seconds:.2f} of a core, "
            f"{1e6 * cpu_s / requests:.0f} us for each request; {FrontEnd.refusals} refused so far"
        )
        before = after
    for task in tasks:
        task.cancel()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mode", default="auto")
    parser.add_argument("--rate", type=float, default=1600)
    parser.add_argument("--profile", action="store_true")
    arguments, (ours, theirs) = parser.parse_args(), multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=be_the_controller, args=(theirs, arguments.mode, arguments.profile)
    )
    process.start()
    theirs.close()
    try:
        uvloop.run(measure(ours, psutil.Process(process.pid), arguments.rate))
    finally:
        process.kill()


if __name__ == "__main__":
    main()
