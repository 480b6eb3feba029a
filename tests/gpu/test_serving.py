"""The whole server on the GPU's path."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.emulated_gpu.trace import IS_EMULATED, details
from tests.support.models import MOE, Oracle, save_tiny
from tests.support.server import Server, wait_until

ON_GPU, ALL_SHAPES = torch.cuda.is_available(), bool(os.environ.get("TWINPOOL_TEST_ALL_SHAPES"))
POOLS = ["--mode", "disaggregated"]
LAYOUTS = {
    "colocated": ["--mode", "colocated", "--workers", 1],
    "1+1": POOLS,
    "TP2 to TP1": [*POOLS, "--prefill-tensor-parallel-size", 2],
    "PP2 to TP2": [*POOLS, "--prefill-pipeline-parallel-size", 2, "--decode-tensor-parallel-size", 2],
}
WIDE = ["--tensor-parallel-size", 2, "--enable-expert-parallel", "--enable-dp-attention"]
LIMITS = {"max-batch-total-tokens": 512, "chunked-prefill-size": 24, "max-num-seqs": 2, "itl-slo-ms": 1e7}
# Of a logprob. The tiny model's are spread over about 10.
TOLERANCE = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.15}
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0, "return_token_ids": True}
USUAL = [("colocated", "bfloat16"), ("TP2 to TP1", "bfloat16"), ("PP2 to TP2", "float16")]
EVERY = [(layout, dtype) for layout in LAYOUTS for dtype in ("bfloat16", "float16")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("two heads"), num_attention_heads=2, num_key_value_heads=2)


@pytest.fixture(scope="module")
def oracle(folder):
    return Oracle(folder)


def serve(folder, device, layout, dtype):
    limits = [each for name, value in LIMITS.items() for each in (f"--{name}", value)]
    flags = LAYOUTS.get(layout, WIDE)
    return Server(folder, "--device", device.type, "--dtype", dtype, "--launcher", "local", *flags, *limits)


def check_start(server, device):
    assert "TritonKernels" in server.log
    assert "FAILED" not in server.log and "cannot be captured" not in server.log
    assert {each["device"] for each in server.workers()} == {device.type}


def check_answer(server, oracle, prompt, dtype):
    """Each token is transformers' first choice, or within rounding of it, and as likely."""
    (choice,) = server.call("/v1/completions", GREEDY | {"prompt": prompt})[1]["choices"]
    token_ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    assert len(token_ids) == GREEDY["max_tokens"]
    if dtype == "float32":
        oracle.check_greedy(prompt, token_ids, logprobs)
    for index, (token_id, logprob) in enumerate(zip(token_ids, logprobs, strict=True)):
        expected = oracle.next_logits(prompt + token_ids[:index]).log_softmax(0)
        assert logprob == pytest.approx(expected[token_id].item(), abs=TOLERANCE[dtype])
        assert logprob == pytest.approx(expected.max().item(), abs=TOLERANCE[dtype])


def check_traffic(server, oracle, dtype, trace):
    """Chunked prompts beside streams, greedy and sampled."""
    started = trace.take()
    sampled = {"prompt": [7] * 9, "max_tokens": 6, "ignore_eos": True, "top_p": 0.9, "top_k": 20, "seed": 1}
    with ThreadPoolExecutor() as threads:
        drawn = threads.submit(server.call, "/v1/completions", sampled | {"frequency_penalty": 1})
        prompts = [list(range(60)), list(range(100, 117))]
        list(threads.map(lambda prompt: check_answer(server, oracle, prompt, dtype), prompts))
        assert drawn.result()[1]["usage"]["completion_tokens"] == 6
    server.wait_until_clean()
    if IS_EMULATED:
        check_trace(started, trace.take())


def check_trace(started, serving):
    stepping = [entry for entry in serving if entry.on_main_thread]
    assert details(stepping, "graph")
    # A step loop waits only for an earlier step's tokens, and does so with the next step launched.
    assert set(details(stepping, "wait")) <= {"event", "event, with more work queued"}
    assert "event, with more work queued" in details(stepping, "wait")
    assert not details(serving, "pageable copy")
    linked = set()
    for entry in started + serving:
        if entry.kind == "nccl" and not entry.on_main_thread:
            linked.add(entry.pid)
        assert not (entry.kind == "load" and entry.pid in linked), entry


@pytest.mark.skipif(not ON_GPU and not ALL_SHAPES, reason="slow to interpret")
@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        pytest.param(*case, marks=pytest.mark.xdist_group(" ".join(case)))
        for case in ([("PP2 to TP2", "float32")] if not ON_GPU else EVERY if ALL_SHAPES else USUAL)
    ],
)
def test_answers_match_transformers(folder, oracle, device, trace, layout, dtype):
    with serve(folder, device, layout, dtype) as server:
        check_start(server, device)
        check_traffic(server, oracle, dtype, trace)
        transfers = server.cluster()["kv_transfers"]
        assert (transfers["completed"], transfers["failed"]) == (0 if layout == "colocated" else 3, 0)


@pytest.mark.skipif(not ON_GPU, reason="slow to interpret")
def test_ranks_with_their_own_experts_and_sequences_match_transformers(tmp_path, device, trace):
    folder = save_tiny(tmp_path, **MOE, num_attention_heads=2, num_key_value_heads=2)
    with serve(folder, device, "DP2 EP2", "float16") as server:
        check_start(server, device)
        check_traffic(server, Oracle(folder), "float16", trace)


def test_a_hand_off_and_a_killed_peer(folder, oracle, device, trace):
    dtype = "float16" if ON_GPU else "float32"
    with serve(folder, device, "1+1", dtype) as server:
        check_start(server, device)
        check_answer(server, oracle, list(range(130, 200)), dtype)
        block_bytes = 2 * 2 * 2 * 16 * 16 * getattr(torch, dtype).itemsize
        assert server.cluster()["kv_transfers"] == {"completed": 1, "failed": 0, "bytes": 5 * block_bytes}
        if ON_GPU:
            check_traffic(server, oracle, dtype, trace)
        os.kill(server.workers("prefill")[0]["pid"], signal.SIGKILL)
        check_answer(server, oracle, list(range(200, 230)), dtype)
        wait_until(lambda: [each["restarts"] for each in server.workers()] == [1, 0])
        server.wait_until_clean()
