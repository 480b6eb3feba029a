"""The whole server on the GPU's path, from two processes with a link between them."""

import os
import signal

from tests.support.models import Oracle, save_tiny
from tests.support.server import Server, wait_until


def test_a_hand_off_and_a_killed_peer(device, tmp_path):
    folder = save_tiny(tmp_path, num_attention_heads=2, num_key_value_heads=1)
    oracle = Oracle(folder)
    pools = ["--mode", "disaggregated", "--launcher", "local", "--dtype", "float32"]
    limits = [
        "--max-batch-total-tokens",
        512,
        "--chunked-prefill-size",
        24,
        "--max-num-seqs",
        4,
        "--itl-slo-ms",
        1e7,
    ]

    def check(prompt):
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        (choice,) = server.call("/v1/completions", body | {"return_token_ids": True})[1]["choices"]
        oracle.check_greedy(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])

    with Server(folder, *pools, *limits) as server:
        assert (
            "TritonKernels" in server.log
            and "FAILED" not in server.log
            and "cannot be captured" not in server.log
        )
        assert {each["device"] for each in server.workers()} == {device.type}
        check(list(range(70)))
        assert server.cluster()["kv_transfers"] == {
            "completed": 1,
            "failed": 0,
            "bytes": 5 * 2 * 2 * 16 * 16 * 4,
        }
        os.kill(server.workers("prefill")[0]["pid"], signal.SIGKILL)
        check(list(range(100, 130)))
        wait_until(lambda: [each["restarts"] for each in server.workers()] == [1, 0])
        server.wait_until_clean()
