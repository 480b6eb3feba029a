"""The real step loop and runner, on a thread of this process."""

import threading
from queue import SimpleQueue

import pytest
import torch

from cluster.protocol.messages import Notice, Reserve, Submit
from cluster.worker.loop import Worker
from cluster.worker.policy import RECOVERY_STEPS, WorkerPolicy
from engine.execution.runner import Runner
from engine.scheduling.plan import PENDING
from engine.scheduling.request import Sample, SamplingParams, Token
from kvtransfer.channel import LinkSettings
from kvtransfer.protocol import Grant, HandoffFailed
from tests.support.policy import COST, Bench, limits, request
from tests.support.server import wait_until

WITH_LOGPROBS = SamplingParams(logprobs=0)


class ShortOfMemory:
    """A model whose last layer asks torch for more memory than there is, in steps that are too big."""

    def __init__(self, model, too_big):
        self._model, self._too_big, self.failures = model, too_big, 0

    def __getattr__(self, name):
        return getattr(self._model, name)

    def __call__(self, batch, *arguments):
        logits = self._model(batch, *arguments)
        if self._too_big(batch):
            self.failures += 1
            torch.empty(1 << 58)
        return logits


@pytest.fixture(params=[False, True], ids=["in turn", "overlapped"])
def start(request, tiny_runner):
    workers = []

    def start(too_big=lambda batch: False, role="colocated", slack_s=30, **chosen):
        model, events = ShortOfMemory(tiny_runner.model, too_big), SimpleQueue()
        policy = WorkerPolicy(role, limits(kv_blocks=128, **chosen), COST)
        worker = Worker(
            policy,
            Runner(model, tiny_runner.cache),
            LinkSettings("127.0.0.1", "", model.kernels),
            lambda sent: [*map(events.put, sent)],
            overlap=request.param,
            step_slack_s=slack_s,
        )
        workers.append((worker, threading.Thread(target=worker.run)))
        workers[-1][1].start()
        return worker, model, iter(lambda: events.get(timeout=60), None)

    yield start
    for worker, thread in workers:
        worker.stop()
        thread.join()


@pytest.mark.parametrize(
    ("too_big", "advice"),
    [
        (lambda batch: len(batch.token_ids) > 40, "--max-batch-prefill-tokens"),
        (
            lambda batch: sum(at > 60 and size == 1 for at, size, _ in batch.attention.chunks.as_lists()) > 2,
            "--max-num-seqs",
        ),
    ],
    ids=["prefill", "decode"],
)
def test_running_out_of_memory_fails_no_request(start, tiny_oracle, too_big, advice):
    worker, model, events = start(too_big)
    prompts = {id: range(id, id + 50) for id in range(6)}
    worker.handle(Submit(request(id, prompt, 25, sampling=WITH_LOGPROBS)) for id, prompt in prompts.items())
    seen = []
    while sum(isinstance(each, Token) and bool(each.finish_reason) for each in seen) < len(prompts):
        seen.append(next(events))
    for id, prompt in prompts.items():
        samples = [each.sample for each in seen if isinstance(each, Token) and each.request_id == id]
        assert len(samples) == 25
        tiny_oracle.check_samples(prompt, samples)
    assert model.failures >= 2
    assert sum(isinstance(each, Notice) and advice in each.text for each in seen) == 1


def test_a_stop_that_is_seen_one_step_late_costs_no_token_and_no_block(tiny_runner):
    def answer(**more):
        bench = Bench(runner=tiny_runner, kv_blocks=128)
        bench.submit(1, range(10), 20, **more)
        bench.submit(2, range(20, 30), 20, sampling=SamplingParams(temperature=1))
        assert bench.finish_overlapped() == 19 and bench.is_clean
        return [[sample.token_id for sample in bench.samples(id)] for id in (1, 2)], bench.tokens(1)[-1]

    (whole, other), _ = answer()
    stop = whole[6]  # The step after it opens a new block.
    stopped, last = answer(stop_token_ids=(stop,))
    assert stopped == [whole[: whole.index(stop) + 1], other] and last.finish_reason == "stop"


def test_a_step_planned_ahead_keeps_a_stopped_sequences_blocks_until_it_ends():
    bench = Bench()
    bench.submit(1, 16, 20, stop_token_ids=(7,))
    bench.policy.plan(0)
    (ahead,) = bench.policy.plan(0)
    assert (ahead.position, ahead.token_ids) == (16, [PENDING])
    bench.policy.commit([Sample(7)], 0.01, 0)
    assert bench.policy.scheduler.kv.pool.in_use == 2
    bench.policy.commit([Sample(8)], 0.01, 0)
    assert bench.samples(1) == [Sample(7)] and bench.is_clean


def test_a_lowered_ceiling_comes_back():
    bench = Bench()
    bench.submit(1, 200, RECOVERY_STEPS * 2 + 10)
    bench.policy.plan(0)
    assert bench.policy.out_of_memory()
    assert bench.finish()[:2] == [{1: 100}, {1: 100}]
    assert bench.policy.scheduler.budget.prefill_ceiling == 256


def test_there_is_no_smaller_step_than_one_decode():
    bench = Bench()
    bench.submit(1, 1)
    bench.policy.plan(0)
    assert not bench.policy.out_of_memory()


def test_an_idle_worker_wakes_for_a_deadline(start):
    worker, _, events = start(role="decode", handoff_timeout_s=0.01)
    worker.handle([Reserve(request(1, range(9), 5), link_id=1)])
    assert any(isinstance(each, HandoffFailed) for each in events)


def test_a_transfer_on_a_link_that_has_gone_fails_and_frees_its_blocks(start):
    worker, _, events = start(role="prefill", max_num_seqs=1)
    worker.handle([Submit(request(1, range(9), 5), 1), Grant(1, 1, (0,)), Submit(request(2, range(9)))])
    assert any(each == HandoffFailed(1, "the link failed") for each in events)
    assert any(isinstance(each, Token) and each.request_id == 2 for each in events)


def test_a_stuck_step_stops_heartbeats_but_idling_and_a_step_predicted_to_be_long_do_not(start):
    entered, go_on = threading.Event(), threading.Event()
    worker, _, events = start(lambda batch: entered.set() or not go_on.wait(60), slack_s=0)
    assert worker.is_advancing()
    worker.handle([Submit(request(1, range(1)))])  # Predicted to take 12 ms.
    wait_until(lambda: not worker.is_advancing())
    go_on.set()
    assert any(isinstance(each, Token) for each in events)
    wait_until(worker.is_advancing)
    entered.clear(), go_on.clear()
    worker.handle([Submit(request(2, [1] * 256))])  # And this one 330 ms.
    assert entered.wait(60) and not go_on.wait(0.5) and worker.is_advancing()
    go_on.set()


def test_a_step_whose_transfer_never_starts_reports_no_layer_progress(start, monkeypatch):
    given = []

    def launch(runner, plan, previous, progress, real=Runner.launch):
        given.append(progress)
        return real(runner, plan, previous, progress)

    monkeypatch.setattr(Runner, "launch", launch)
    worker, _, events = start(role="prefill")
    worker.handle([Submit(request(1, range(1), 5), 1), Grant(1, 1, (0,))])
    assert any(isinstance(each, Token) for each in events) and given == [None]
