"""The chart's pods as processes on separate hosts, with this file as the kubelet and the operator."""

import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from engine.cache_home import cache_home
from tests.support.chart import ROOT, Pod, render
from tests.support.gated_hub import MODEL, TOKEN, gated_hub
from tests.support.namespaces import can_make_namespaces, ip, private_network
from tests.support.needs import needs, needs_programs
from tests.support.server import Api, wait_until

pytestmark = [
    needs_programs("helm"),
    needs(can_make_namespaces(), "root and iproute2, for network namespaces"),
]

HEAD, FRONT_END, PREFILL, DECODE, TESTER, CONTROLLER, SECOND_FRONT_END, SECOND_CONTROLLER = range(10, 18)
CONTROLLER_SERVICE = "10.77.0.100"
BLOCK_BYTES = 16 * 2 * 2 * 2 * 16 * 4


@pytest.fixture
def install(tiny_folder, tmp_path):
    """The two topologies differ in nothing else, and neither has a mode."""
    cache_home().mkdir(parents=True, exist_ok=True)
    folders = {"model": tiny_folder, "cache/twinpool": cache_home()}
    values = {
        # With so loose a target, auto has no reason to read a prompt on the decode worker.
        "settings": {
            "chunked-prefill-size": 16,
            "worker-timeout-s": 5,
            "ttft-slo-ms": 600_000,
        },
        "drainSeconds": 600,
        "secrets": {"apiKey": {"value": "sesame"}},
        "workerGroups": {role: {"cpus": 1} for role in ("prefill", "decode")},
        "extraVolumes": [
            {"name": f"v{n}", "hostPath": {"path": str(path)}} for n, path in enumerate(folders.values())
        ],
        "extraVolumeMounts": [
            {"name": f"v{n}", "mountPath": f"/srv/{name}"} for n, name in enumerate(folders)
        ],
        "env": [
            {"name": "PYTHONPATH", "value": f"{ROOT}/tests/support/faulty:{ROOT}"},
            {"name": "STEP_S", "value": "0.04"},
            {"name": "OMP_WAIT_POLICY", "value": "passive"},
        ],
    }
    services = {"demo-twinpool-head-svc": f"10.77.0.{HEAD}", "demo-twinpool": f"10.77.0.{FRONT_END}"}
    services["demo-twinpool-controller"] = CONTROLLER_SERVICE
    with private_network(), ExitStack() as stack:

        def install(topology, model, **more):
            manifests = render(
                values | more | {"topology": topology, "settings": values["settings"] | {"model": model}}
            )
            hub = stack.enter_context(gated_hub(tiny_folder, "10.77.0.1"))

            def start(component, number):
                access = (
                    hub if component == "front-end" else {}
                )  # As in a Ray job, the other nodes have none.
                stack.callback((pod := Pod(manifests, component, number, tmp_path, services, **access)).close)
                return pod

            return start

        yield install


def check(api, oracle, seed, length, max_tokens=5):
    prompt = random.Random(seed).choices(range(250), k=length)
    (choice,) = api.complete(prompt, max_tokens).choices
    oracle.check_greedy(prompt, choice.token_ids, choice.logprobs.token_logprobs)


def test_one_node_runs_colocated_with_chunking(install, tiny_oracle):
    start = install("single-node", "/srv/model")
    (front := start("front-end", FRONT_END)).wait_until_ready()
    api = Api(8000, "sesame", front.address)
    assert (api.cluster()["mode"], len(api.workers())) == ("colocated", 1)
    check(api, tiny_oracle, 0, 160)
    assert api.metrics()['twinpool_stage_seconds_sum{stage="prefill"}'] > 10 * 0.04  # Ten steps.
    assert start("test", TESTER).process.wait(60) == 0
    assert front.delete() == 0


@pytest.mark.ray
def test_three_nodes_run_two_pools_through_a_late_node_a_partition_and_a_deleted_pod(install, tiny_oracle):
    start = install("cluster", MODEL)
    head, front = start("head", HEAD), start("front-end", FRONT_END)
    api = Api(8000, "sesame", front.address)
    head.wait_until_ready()
    wait_until(lambda: "waiting for a node to join" in front.log, 200)
    assert front.passes("livenessProbe") and not front.passes("readinessProbe")

    prefill = start("workers-prefill", PREFILL)
    wait_until(lambda: "decode worker(s), labelled twinpool/role=decode" in front.log, 200)
    decode = start("workers-decode", DECODE)
    for pod in (prefill, decode, front):
        pod.wait_until_ready()
    wait_until(lambda: len(api.workers()) == 2)
    api.wait_until_ready()
    assert api.cluster()["mode"] == "disaggregated"
    assert {each["role"]: each["node"] for each in api.workers()} == {
        "prefill": prefill.address,
        "decode": decode.address,
    }
    for pod in (head, front, prefill, decode):
        assert TOKEN not in pod.log and not pod.run(f"grep -rl {TOKEN} /srv/scratch/ray || true")
        assert min(pod.file_limits()) > 1024
    head_hook = head.start_pre_stop()

    before = decode.received_bytes()
    check(api, tiny_oracle, 0, 480)
    assert api.cluster()["kv_transfers"] == {"completed": 1, "failed": 0, "bytes": 30 * BLOCK_BYTES}
    assert decode.received_bytes() - before > 30 * BLOCK_BYTES

    with ThreadPoolExecutor(1) as pool:
        prefill.isolate()
        before, answer = decode.received_bytes(), pool.submit(check, api, tiny_oracle, 1, 480)
        wait_until(lambda: decode.received_bytes() - before > 3 * BLOCK_BYTES)
        decode.isolate()
        answer.result()
        assert (api.cluster()["resumes"], api.cluster()["kv_transfers"]["failed"]) == (1, 1)
        decode.isolate(False)
        api.wait_until_ready()
        api.wait_until_clean()
        assert not any(each["restarts"] for each in api.workers())

        answer = pool.submit(check, api, tiny_oracle, 2, 20, 150)
        wait_until(lambda: api.cluster()["kv_transfers"]["completed"] == 2)
        decode.delete()
        answer.result()
    assert api.metrics()['twinpool_resumes_total{cause="drain"}'] == 1
    wait_until(lambda: [each["role"] for each in api.workers()] == ["prefill"])
    assert front.passes("readinessProbe") and front.delete() == 0
    assert head_hook.poll() is None  # The head stays for as long as any worker's pod does.
    prefill.delete()
    assert head_hook.wait(60) == 0


@contextmanager
def service(address, port, pods):
    """As a Service does, it passes each connection on to the latest of `pods`."""
    ip(f"ip address add {address}/24 dev br0")

    def pump(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def accept():
        with suppress(OSError):
            while client := listener.accept()[0]:
                try:
                    server = socket.create_connection((pods[-1].address, port), 0.5)
                except OSError:
                    client.close()
                    continue
                server.settimeout(None)
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    with socket.create_server((address, port)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.ray
def test_the_workers_outlive_the_controller_s_pod_and_a_front_end_s(install, tiny_oracle):
    start = install("cluster", "/srv/model", frontEnd={"replicas": 2})
    start("head", HEAD), start("workers-decode", DECODE)
    controllers = [start("controller", CONTROLLER)]
    fronts = [start("front-end", number) for number in (FRONT_END, SECOND_FRONT_END)]
    first, second = (Api(8000, "sesame", front.address) for front in fronts)
    with service(CONTROLLER_SERVICE, 8002, controllers), ThreadPoolExecutor(2) as pool:
        for pod in (*controllers, *fronts):
            pod.wait_until_ready()
        before = first.cluster()
        assert len(before["front_ends"]) == 2
        assert sorted(
            'twinpool_worker_ready{worker="decode-0"}' in api.metrics() for api in (first, second)
        ) == [False, True]

        under_way = pool.submit(check, first, tiny_oracle, 0, 100, 400)
        wait_until(lambda: first.workers()[0]["kv_blocks_in_use"] > 8)
        assert controllers[0].delete() == 0
        waiting = pool.submit(check, second, tiny_oracle, 1, 100)
        assert all(front.passes("readinessProbe") and front.passes("livenessProbe") for front in fronts)
        controllers.append(start("controller", SECOND_CONTROLLER))
        under_way.result(), waiting.result()
        after = second.cluster()
        assert after["controller"]["epoch"] > before["controller"]["epoch"]
        assert [(each["pid"], each["restarts"]) for each in after["workers"]] == [
            (before["workers"][0]["pid"], 0)
        ]

        prompt = list(range(100))
        next(first.complete(prompt, 400, stream=True))
        fronts[0].close()
        assert second.complete(prompt, 2).usage.prompt_tokens_details.cached_tokens == 96
        second.wait_until_clean()
