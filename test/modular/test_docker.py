"""The image and the manifests say what the server needs. `docker/check` holds them to their own schemas."""

import http.server
import json
import re
import runpy
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from ruamel.yaml import YAML

from mstar.config import load_config
from mstar.mesh import Layout

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", " ")
COMPOSE = YAML(typ="safe").load(ROOT / "docker/compose.yaml")
RESULTS = re.search(r"MSTAR_RESULTS_FOLDER=(\S+)", DOCKERFILE)[1]
SET_NAME = "leaderworkerset.sigs.k8s.io/name"
WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"


def instructions(word):
    return re.findall(rf"^{word} +(.*)", DOCKERFILE, re.MULTILINE)


def served_config(arguments):
    """The config of a `serve` line that listens where the probes and the Services look."""
    arguments = [each for each in arguments if each != "--no-auth"]
    flags = dict(zip(arguments[2::2], arguments[3::2], strict=True))
    assert (arguments[0], flags["--host"], flags["--port"]) == ("serve", "0.0.0.0", "8000")
    return load_config(arguments[1], device=flags.get("--device"))


class Manifest:
    def __init__(self, name):
        documents = YAML(typ="safe").load_all(ROOT / f"docker/kubernetes/{name}.yaml")
        self.workload, self.service, self.policy, self.claim = documents
        spec = self.workload["spec"]
        self.group = spec.get("leaderWorkerTemplate", {})
        self.template = self.group.get("workerTemplate") or spec["template"]
        self.pod = self.template["spec"]
        (self.container,) = self.pod["containers"]
        self.config = served_config(self.container["args"])

    def selected_by(self, selector):
        """The indices of the pods that a selector matches, with the labels that a controller adds."""
        labels = self.template["metadata"]["labels"]
        pods = [
            labels | {SET_NAME: self.workload["metadata"]["name"], WORKER_INDEX: str(index)}
            for index in range(self.group.get("size", 0))
        ]
        return [index for index, pod in enumerate(pods or [labels]) if selector.items() <= pod.items()]

    def volume_at(self, path):
        (name,) = (each["name"] for each in self.container["volumeMounts"] if each["mountPath"] == path)
        (volume,) = (each for each in self.pod["volumes"] if each["name"] == name)
        return volume


@pytest.fixture(scope="module", params=["deployment", "leaderworkerset"])
def manifest(request):
    return Manifest(request.param)


def test_the_image_runs_under_an_init_and_not_as_root(manifest):
    assert json.loads(instructions("ENTRYPOINT")[-1]) == ["tini", "--", "mstar"]
    assert "command" not in manifest.container
    user = int(instructions("USER")[-1].split(":")[0])
    assert user == manifest.pod["securityContext"]["runAsUser"] != 0


def test_the_images_own_command_needs_a_key(mstar):
    code, _, errors = mstar(*json.loads(instructions("CMD")[-1]))
    assert code == 2 and "MSTAR_API_KEY" in errors and "--no-auth" in errors


def test_the_image_keeps_its_jobs_in_a_volume_that_its_user_owns():
    assert instructions("VOLUME") == [RESULTS]
    assert re.search(rf"--owner mstar .* {RESULTS}\n", DOCKERFILE.partition("\nVOLUME")[0])


def test_all_that_the_image_copies_reaches_the_builder():
    let_in = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    copied = {source for line in instructions("COPY") for source in line.split()[:-1]}
    assert copied == let_in
    assert all((ROOT / source).exists() for source in copied)


@pytest.mark.parametrize(("status", "exit_code"), [(200, 0), (503, 1)])
def test_the_health_check_follows_readiness(status, exit_code):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status if self.path == "/health" else 404)
            self.end_headers()

    _, *arguments = json.loads(instructions("HEALTHCHECK")[0].partition(" CMD ")[2])
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.timeout = 30
        answer = threading.Thread(target=server.handle_request)
        answer.start()
        assert "'127.0.0.1', 8000" in arguments[-1]
        arguments[-1] = arguments[-1].replace("8000", str(server.server_port))
        result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        answer.join()
    assert (result.returncode, result.stderr) == (exit_code, "")


def test_the_build_stops_on_a_torch_for_another_device(monkeypatch):
    rocm_build = SimpleNamespace(__version__="2+rocm", version=SimpleNamespace(cuda=None, hip="7", xpu=None))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", rocm_build)
        check = runpy.run_path(str(ROOT / "docker/check_torch.py"))["main"]
    check("rocm")
    check("cpu")
    for variant, message in [("cuda", "is no cuda build"), ("xpu", "is no xpu build"), ("gpu", "not one of")]:
        with pytest.raises(SystemExit, match=message):
            check(variant)


@pytest.mark.parametrize("name", ["tiny", "nano", "first", "second"])
def test_compose(name):
    service = COMPOSE["services"][name]
    config = served_config(service["command"])
    assert f"results:{RESULTS}" in service["volumes"]
    assert int(service["stop_grace_period"].removesuffix("s")) > config.drain_timeout_s
    assert service["shm_size"].endswith("gb")
    is_behind_nginx = f" {name}:8000 " in (ROOT / "docker/nginx.conf").read_text()
    assert service["ports"] == ([] if is_behind_nginx else ["127.0.0.1:8000:8000"])
    assert "MSTAR_API_KEY" in service["environment"]  # with no value, since an empty key is refused
    assert service["command"][-3:] == ["--no-auth", "--allowed-hosts", "localhost"]
    if config.device != "cpu":
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["count"] == config.world_size


def test_probes_are_http_and_only_readiness_waits_for_the_model(manifest):
    probes = {key: value["httpGet"] for key, value in manifest.container.items() if key.endswith("Probe")}
    assert probes == {
        "startupProbe": {"path": "/health/live", "port": "http"},
        "livenessProbe": {"path": "/health/live", "port": "http"},
        "readinessProbe": {"path": "/health", "port": "http"},
    }
    assert {"name": "http", "containerPort": 8000} in manifest.container["ports"]


def test_shared_memory_is_memory_and_what_is_written_has_a_volume(manifest):
    assert manifest.volume_at("/dev/shm")["emptyDir"]["medium"] == "Memory"
    assert manifest.volume_at("/tmp") != manifest.volume_at("/cache")
    assert re.search(r"HF_HOME=/cache/.*MSTAR_CACHE_DIR=/cache/", DOCKERFILE)


def test_a_rolling_update_leaves_a_server_that_has_every_job(manifest):
    spec, volume = manifest.workload["spec"], manifest.volume_at(RESULTS)
    strategy = (
        spec["rolloutStrategy"]["rollingUpdateConfiguration"]
        if manifest.group
        else spec["strategy"]["rollingUpdate"]
    )
    assert spec["replicas"] > strategy["maxUnavailable"]
    assert volume["persistentVolumeClaim"]["claimName"] == manifest.claim["metadata"]["name"]
    assert manifest.claim["spec"]["accessModes"] == ["ReadWriteMany"]
    assert "[postgres,otel]" in DOCKERFILE


def test_the_grace_period_fits_the_drain(manifest):
    _, pause = manifest.container["lifecycle"]["preStop"]["exec"]["command"]
    assert manifest.pod["terminationGracePeriodSeconds"] > int(pause) + manifest.config.drain_timeout_s


def test_each_rank_has_a_device_and_no_tp_group_crosses_hosts(manifest):
    layout = Layout.of(manifest.config)
    hosts = layout.ranks_by_host(manifest.group.get("size", 1))
    assert manifest.container["resources"]["limits"]["nvidia.com/gpu"] == len(hosts[0])
    for group in (group for instance in layout.instances for group in instance.tp_groups):
        assert any(set(group) <= set(host) for host in hosts)


def test_the_service_selects_the_leader_alone(manifest):
    assert manifest.service["kind"] == "Service"
    assert manifest.selected_by(manifest.service["spec"]["selector"]) == [0]
    assert [port["targetPort"] for port in manifest.service["spec"]["ports"]] == ["http"]


def test_only_peers_reach_more_than_the_api(manifest):
    policy, everyone = manifest.policy["spec"], list(range(manifest.group.get("size", 1)))
    assert manifest.selected_by(policy["podSelector"]["matchLabels"]) == everyone
    assert policy["policyTypes"] == ["Ingress"]
    *peers, clients = policy["ingress"]
    assert clients["ports"] == [{"protocol": "TCP", "port": 8000}]
    assert peers == ([{"from": [{"podSelector": policy["podSelector"]}]}] if manifest.group else [])


def test_secrets_are_required_and_not_written_out(manifest):
    secrets = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in manifest.container["env"]}
    required = {name for name, source in secrets.items() if not source.get("optional")}
    assert required == {"MSTAR_API_KEY", "MSTAR_DATABASE_URL"} | (
        {"MSTAR_CLUSTER_TOKEN"} if manifest.group else set()
    )


def test_the_set_leaves_recovery_to_the_server():
    hosts = Manifest("leaderworkerset")
    assert hosts.group["restartPolicy"] == "None"
    assert hosts.workload["spec"]["startupPolicy"] == "LeaderCreated"
    assert hosts.service["metadata"]["name"] != hosts.workload["metadata"]["name"]
