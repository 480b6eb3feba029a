"""What the chart renders."""

import json
import re
import tomllib

import pytest
import yaml

from engine.platforms.accelerators import ACCELERATORS
from tests.support.chart import CHART, EXAMPLES, ROOT, helm, pod_templates, render
from tests.support.needs import needs_programs
from twinpool import __version__
from twinpool.settings.sources import load_settings

pytestmark = needs_programs("helm")

NAME, CLUSTER = "demo-twinpool", {"topology": "cluster"}


def settings_of(manifests, tmp_path):
    (tmp_path / "c.yaml").write_text(manifests["ConfigMap", NAME]["data"]["twinpool.yaml"])
    return load_settings([], tmp_path / "c.yaml")


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_lints_and_its_pods_are_fit_for_production(example, tmp_path):
    helm("lint", "--strict", CHART, "--values", example)
    manifests = render({}, "--values", example)
    assert settings_of(manifests, tmp_path).model
    pods = pod_templates(manifests)
    del pods["test"]
    for component, pod in pods.items():
        (container,), volumes = (
            pod["spec"]["containers"],
            {each["name"]: each for each in pod["spec"]["volumes"]},
        )
        (shared,) = [each["name"] for each in container["volumeMounts"] if each["mountPath"] == "/dev/shm"]
        assert (
            volumes[shared]["emptyDir"]["medium"] == "Memory"
            and pod["spec"]["securityContext"]["runAsNonRoot"]
        )
        assert container["resources"]["requests"] == container["resources"]["limits"]
        probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
        asked = [probe["httpGet"]["path"] if "httpGet" in probe else probe["tcpSocket"] for probe in probes]
        expected = {
            "front-end": ["/health", "/health", "/metrics"],
            "controller": [{"port": "controller"}] * 3,
        }
        assert asked == expected.get(component, ["/api/healthz"] * 3)
    front = pods["front-end"]["spec"]
    probe, command = front["containers"][0]["startupProbe"], front["containers"][0]["command"][-1]
    assert probe["periodSeconds"] * probe["failureThreshold"] == 3600
    assert front["terminationGracePeriodSeconds"] > 5 + int(
        re.search(r"--shutdown-grace-s (\d+)", command)[1]
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replicas": 2}, "replicas"),
        ({"workerGroups": {"decode": {"gpu": 1}}}, "gpu"),
        ({"workerGroups": {"big": {"role": "decode"}}}, "replicas"),
        ({"frontEnd": {"memory": "8GB"}}, "memory"),
        ({"nccl": {"DEBUG": "1"}}, "DEBUG"),
        ({"settings": {"API_KEY": "x"}}, "use secrets.apiKey"),
        ({"settings": {"port": 80}}, "use service.port"),
        ({"secrets": {"apiKey": {"value": "a", "existingSecret": "b"}}}, "not both"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"modelCache": {"existingClaim": "a", "hostPath": "/b"}}, "only one of"),
        ({"frontEnd": {"extraResources": {"nvidia.com/mig-1g.10gb": "1"}}}, "its name as gpuResourceName"),
        (CLUSTER | {"modelCache": {"claim": {"create": True}}}, "ReadWriteMany"),
    ],
)
def test_a_mistake_is_named(values, cause):
    assert cause in helm("template", CHART, values=values, check=False)


def test_settings_pass_through_as_they_are(tmp_path):
    odd = 'a: "b" #c $(HOME) {{ .Release }}\nd'
    given = {
        "model": odd,
        "max_batch_total_tokens": 10_000_000,
        "served-model-name": ["a", "b"],
        "log-requests": False,
    }
    settings = settings_of(render({"settings": given, "frontEnd": {"gpus": 4}}), tmp_path)
    assert (settings.model, settings.max_batch_total_tokens, settings.served_model_name) == (
        odd,
        10**7,
        ("a", "b"),
    )
    assert (settings.workers, settings.launcher, settings.log_requests) == (4, "local", False)


def test_a_setting_restarts_only_the_front_end_and_a_replica_count_restarts_nothing():
    def changed(**values):
        before, after = pod_templates(render(CLUSTER)), pod_templates(render(CLUSTER | values))
        return {component for component in before if before[component] != after[component]}

    assert (
        changed(settings={"itl-slo-ms": 30})
        == changed(secrets={"apiKey": {"value": "k"}}) - {"test"}
        == {"front-end"}
    )
    assert changed(workerGroups={"decode": {"replicas": 5}}) == set()
    tolerant = pod_templates(render(CLUSTER | {"head": {"tolerations": [{"operator": "Exists"}]}}))["head"]
    assert (
        tolerant["metadata"] != pod_templates(render(CLUSTER))["head"]["metadata"]
    )  # KubeRay sees only this.
    assert len(changed(image={"tag": "next"})) == 5


def test_gpus_selectors_budgets_and_nccl_reach_the_workers():
    manifests = render({"nccl": {"NCCL_BUFFSIZE": 8388608}}, "--values", CHART / "values-cluster.yaml")
    pod = pod_templates(manifests)["workers-decode"]
    (container,) = pod["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1" and pod["spec"]["nodeSelector"]
    assert "--num-gpus=1" in container["command"][-1] and "twinpool/role=decode" in container["command"][-1]
    environment = {each["name"]: each.get("value") for each in container["env"]}
    assert environment["NCCL_BUFFSIZE"] == "8388608" and "TWINPOOL_API_KEY" not in environment
    budget = manifests["PodDisruptionBudget", f"{NAME}-workers-decode"]["spec"]
    assert (
        budget["minAvailable"] == 3
        and budget["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    )


@pytest.mark.parametrize(
    ("values", "device"),
    [
        ({}, "auto"),
        ({"frontEnd": {"gpus": 1}}, "cuda"),
        ({"frontEnd": {"gpus": 1}, "settings": {"DEVICE": "cpu"}}, "cpu"),
        (CLUSTER | {"workerGroups": {"decode": {"gpus": 1}}}, "cuda"),
        (CLUSTER | {"workerGroups": {"decode": {"gpus": 1, "replicas": 0}}}, "auto"),
    ],
)
def test_pods_with_gpus_are_told_to_use_them(values, device, tmp_path):
    assert settings_of(render(values), tmp_path).device == device


def selected(selector, manifests):
    return [
        name
        for name, pod in pod_templates(manifests).items()
        if selector.items() <= pod["metadata"]["labels"].items()
    ]


def test_only_the_api_is_exposed():
    manifests = render(CLUSTER)
    inside, api = (manifests["NetworkPolicy", f"{NAME}-{part}"]["spec"] for part in ("inside", "api"))
    assert len(selected(inside["podSelector"]["matchLabels"], manifests)) == 5
    assert inside["ingress"] == [{"from": [{"podSelector": inside["podSelector"]}]}]
    assert selected(api["podSelector"]["matchLabels"], manifests) == ["front-end"]
    assert api["ingress"] == [{"ports": [{"port": 8000}]}]


def test_two_releases_stand_behind_one_service():
    blue = render(CLUSTER | {"sharedService": {"name": "llm", "create": True}}, release="blue")
    green = render(CLUSTER | {"sharedService": {"name": "llm"}}, release="green")
    assert not blue.keys() & green.keys()
    assert [selected(blue["Service", "llm"]["spec"]["selector"], each) for each in (blue, green)] == [
        ["front-end"]
    ] * 2
    assert selected(blue["Service", "blue-twinpool"]["spec"]["selector"], green) == []


def test_long_release_names_stay_apart_and_within_limits():
    first, second = (render(CLUSTER, release="1." + "x" * 50 + end) for end in "ab")
    assert not first.keys() & second.keys()
    assert all(re.fullmatch("[a-z][a-z0-9-]{0,52}", name) for _, name in first)


def test_the_chart_the_image_and_the_package_agree():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"][
        "wheel"
    ]["packages"]
    assert {f"!{each}" for each in packages} <= set((ROOT / ".dockerignore").read_text().split())
    user = pod_templates(render())["front-end"]["spec"]["securityContext"]["runAsUser"]
    assert f"USER {user}\n" in (ROOT / "Dockerfile").read_text()
    dashboard = render({"grafanaDashboard": {"enabled": True}})["ConfigMap", f"{NAME}-dashboard"]["data"]
    assert json.loads(dashboard["twinpool.json"])["panels"]


def test_max_workers_turns_on_rays_autoscaler():
    groups = {"decode": {"replicas": 2, "maxReplicas": 5}}
    fixed = render(CLUSTER)["RayCluster", NAME]["spec"]
    spec = render(CLUSTER | {"settings": {"max_workers": 12}, "workerGroups": groups})["RayCluster", NAME][
        "spec"
    ]
    assert spec["enableInTreeAutoscaling"] and "enableInTreeAutoscaling" not in fixed
    assert [(each["minReplicas"], each["maxReplicas"]) for each in spec["workerGroupSpecs"]] == [
        (2, 5),
        (1, 12),
    ]
    head = spec["headGroupSpec"]["template"]["spec"]
    assert head["automountServiceAccountToken"] and "--no-monitor" in head["containers"][0]["command"][-1]
    assert not fixed["headGroupSpec"]["template"]["spec"]["automountServiceAccountToken"]
    assert "RAY_AUTH_TOKEN" in [each["name"] for each in spec["autoscalerOptions"]["env"]]


def test_parallel_sizes_decide_how_many_workers_a_pod_holds(tmp_path):
    for sizes, workers in [
        ({"tp-size": 2}, 4),
        ({"tensor_parallel_size": 4, "pipeline-parallel-size": 2}, 1),
        ({"prefill-tensor-parallel-size": 2, "decode-tensor-parallel-size": 3}, 3),
    ]:
        assert settings_of(render({"frontEnd": {"gpus": 8}, "settings": sizes}), tmp_path).workers == workers
    groups = {"prefill": {"gpus": 2}, "decode": {"gpus": 2}}
    with pytest.raises(AssertionError, match="decode a multiple of 4"):
        render(CLUSTER | {"settings": {"decode-tensor-parallel-size": 4}, "workerGroups": groups})


@pytest.mark.parametrize("by", ["device", "resource"])
@pytest.mark.parametrize("accelerator", ACCELERATORS.values(), ids=ACCELERATORS)
def test_each_accelerator_gets_its_device_and_its_resources_in_kubernetes_and_ray(accelerator, by, tmp_path):
    given = {
        "device": {"settings": {"device": accelerator.name}},
        "resource": {"gpuResourceName": accelerator.kubernetes_resource},
    }
    manifests = render(CLUSTER | given[by] | {"workerGroups": {"decode": {"gpus": 2}}})
    assert settings_of(manifests, tmp_path).device == accelerator.name
    (container,) = pod_templates(manifests)["workers-decode"]["spec"]["containers"]
    assert container["resources"]["limits"][accelerator.kubernetes_resource] == "2"
    groups = manifests["RayCluster", NAME]["spec"]["workerGroupSpecs"]
    parameters = next(each["rayStartParams"] for each in groups if each["groupName"] == "decode")
    if accelerator.ray_resource == "GPU":
        assert "--num-gpus=2 " in container["command"][-1] and parameters == {"num-gpus": "2"}
    else:
        assert "--num-gpus=0 " in container["command"][-1]
        assert """--resources='{"NPU": 2}'""" in container["command"][-1]
        assert json.loads(json.loads(parameters["resources"])) == {"NPU": 2}  # KubeRay's double quoting.


def test_only_the_front_end_gets_the_tenants_file():
    manifests = render({"tenantsSecret": "teams", "topology": "cluster"})
    settings = yaml.safe_load(manifests["ConfigMap", "demo-twinpool"]["data"]["twinpool.yaml"])
    assert settings["tenants-file"] == "/srv/tenants/tenants.yaml"
    volume = {"name": "tenants", "secret": {"secretName": "teams"}}
    pods = pod_templates(manifests)
    assert [name for name, pod in pods.items() if volume in pod["spec"].get("volumes", ())] == ["front-end"]
