"""Expert parallelism and data-parallel attention, over Gloo, against transformers."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine.distributed.parallel import Parallel
from engine.errors import SetupError
from tests.end_to_end.test_parallel import ALL_SHAPES, EIGHT_HEADS, LIMITS, SLOWED, check, check_several
from tests.support.architectures import plain_model, save_shrunk
from tests.support.models import MOE, Oracle, save_tiny
from tests.support.server import Server, wait_until
from twinpool.serving.model import describe_model
from twinpool.settings.declaration import Settings
from twinpool.settings.sources import Given, load_settings

SHAPES = {
    str(shape): shape
    for ranks in (1, 2, 4)
    for stages in (1, 2)
    for expert in (False, True)
    for data in (False, True)
    if (shape := Parallel(ranks, stages, expert, data)).is_wide <= (ranks > 1)
}


def flags_for(name, pool=""):
    shape = SHAPES[name]
    switches = {"enable-expert-parallel": shape.expert, "enable-dp-attention": shape.data}
    return [
        f"--{pool}tensor-parallel-size={shape.tensor}",
        f"--{pool}pipeline-parallel-size={shape.pipeline}",
        *(f"--{pool}{switch}" for switch, is_on in switches.items() if is_on),
    ]


def tiny(folder, family):
    if family == "Qwen3-MoE":
        return save_tiny(folder, **MOE | EIGHT_HEADS), Oracle(folder)
    return save_shrunk(folder, family), Oracle(folder, plain_model(folder))


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("DeepSeek V3", "TP2 EP2", "DP2 EP2"),
        pytest.param("DeepSeek V3", "DP2 EP2", "DP4 EP4", marks=ALL_SHAPES),
        pytest.param("DeepSeek V3", "TP4 EP4", "TP1", marks=ALL_SHAPES),
        pytest.param("Qwen3-MoE", "DP4 EP4", "TP2 EP2", marks=ALL_SHAPES),
        pytest.param("Qwen3-MoE", "TP4 EP4", "DP2 EP2", marks=ALL_SHAPES),
        pytest.param("Qwen3-MoE", "DP2 EP2 PP2", "DP2 TP2", marks=ALL_SHAPES),
    ],
)
def test_kv_goes_to_the_rank_that_owns_the_sequence(tmp_path, family, prefill, decode):
    folder, oracle = tiny(tmp_path, family)
    pools = ["--mode=disaggregated", *flags_for(prefill, "prefill-"), *flags_for(decode, "decode-")]
    with Server(folder, "--launcher=local", *pools, *LIMITS) as server:
        check_several(server, oracle)
        shown = [(each["expert_parallel"], each["dp_attention"]) for each in server.workers()]
        assert shown == [(SHAPES[name].expert, SHAPES[name].data) for name in (prefill, decode)]
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("family", "shape"),
    [("Qwen3-MoE", "DP2 EP2"), pytest.param("DeepSeek V3", "DP2 EP2", marks=ALL_SHAPES)],
)
def test_the_loss_of_a_rank_breaks_no_stream(tmp_path, family, shape):
    folder, oracle = tiny(tmp_path, family)
    with (
        Server(folder, "--launcher=local", *flags_for(shape), *LIMITS, environment=SLOWED) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        check_several(server, oracle)
        answers = [pool.submit(check, server, oracle, length, 80) for length in (20, 21, 22)]
        (worker,) = wait_until(lambda: [each for each in server.workers() if each["running"] == 3])
        os.kill(next(pid for pid in worker["rank_pids"] if pid != worker["pid"]), signal.SIGKILL)
        for answer in answers:
            answer.result()
        assert (server.workers()[0]["restarts"], server.cluster()["resumes"]) == (1, 3)
        assert not any(map(psutil.pid_exists, worker["rank_pids"]))


def test_what_cannot_be_divided_so_is_refused(tmp_path, tiny_folder):
    with pytest.raises(SetupError, match="--enable-dp-attention is for a mixture of experts"):
        describe_model(Settings(model=str(tiny_folder), tensor_parallel_size=2, enable_dp_attention=True))
    wide = {"tensor_parallel_size": 64, "enable_expert_parallel": True, "enable_dp_attention": True}
    with pytest.raises(SetupError, match=r"cannot divide \d experts among 64 ranks"):
        describe_model(Settings(model=str(save_tiny(tmp_path, **MOE)), **wide))
    with pytest.raises(SetupError, match="--dp is ambiguous beside expert parallelism"):
        load_settings([Given("dp", "8", "--dp"), Given("enable-expert-parallel", "true", "--enable-…")])
