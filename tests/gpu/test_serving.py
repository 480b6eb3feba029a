"""The whole server on the GPU's path, from two processes with a link between them."""

import os
import signal

import pytest
import torch

from tests.support.models import Oracle, save_tiny
from tests.support.server import Server, wait_until

POOLS = ["--mode", "disaggregated", "--launcher", "local", "--dtype", "float32"]
LIMITS = [
    "--max-batch-total-tokens",
    512,
    "--chunked-prefill-size",
    24,
    "--max-num-seqs",
    4,
    "--itl-slo-ms",
    1e7,
]


def check(server, oracle, prompt):
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    (choice,) = server.call("/v1/completions", body | {"return_token_ids": True})[1]["choices"]
    oracle.check_greedy(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.mark.skipif(
    not torch.cuda.is_available() and not os.environ.get("TWINPOOL_TEST_ALL_SHAPES"),
    reason="slow to interpret",
)
def test_two_stages_hand_off_to_two_parts(tmp_path):
    folder = save_tiny(tmp_path, num_attention_heads=2, num_key_value_heads=2)
    shapes = ["--prefill-pipeline-parallel-size", 2, "--decode-tensor-parallel-size", 2]
    with Server(folder, *POOLS, *shapes, *LIMITS) as server:
        check(server, Oracle(folder), list(range(40)))
        assert server.cluster()["kv_transfers"]["completed"] == 1 and "FAILED" not in server.log


def test_a_hand_off_and_a_killed_peer(device, tmp_path):
    folder = save_tiny(tmp_path, num_attention_heads=2, num_key_value_heads=1)
    oracle = Oracle(folder)
    with Server(folder, *POOLS, *LIMITS) as server:
        assert (
            "TritonKernels" in server.log
            and "FAILED" not in server.log
            and "cannot be captured" not in server.log
        )
        assert {each["device"] for each in server.workers()} == {device.type}
        check(server, oracle, list(range(70)))
        assert server.cluster()["kv_transfers"] == {
            "completed": 1,
            "failed": 0,
            "bytes": 5 * 2 * 2 * 16 * 16 * 4,
        }
        os.kill(server.workers("prefill")[0]["pid"], signal.SIGKILL)
        check(server, oracle, list(range(100, 130)))
        wait_until(lambda: [each["restarts"] for each in server.workers()] == [1, 0])
        server.wait_until_clean()
