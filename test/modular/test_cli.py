"""The commands that start no process."""

import contextlib
import json
import socket

import pytest

from mstar.cli import serve, serve_main
from mstar.config import bundled_configs
from mstar.mesh import deadlock
from test.support.server import config_path

WALKS = {
    "model": "cosmos3_tiny",
    "node_groups": [
        {"node_names": ["dit"], "ranks": [0, 1], "tp_size": 2, "graph_walks": ["prefill"]},
        {"node_names": ["dit"], "ranks": [0, 1], "sp_size": 2, "graph_walks": ["image_gen"]},
        {"node_names": ["vae_decoder"], "ranks": [0]},
    ],
}


@pytest.fixture
def served(monkeypatch):
    """What `serve` would have run, in place of running it."""
    seen = {}

    class NoHost:
        @classmethod
        def start(cls, config, *_, **__):
            seen["config"] = config
            return cls()

        def close(self):
            pass

    monkeypatch.setattr("mstar.cluster.local.LocalHost", NoHost)
    monkeypatch.setattr(serve, "_run", lambda *_: None)
    return seen


def test_plan_shows_the_halves_of_guidance_and_proves_that_they_start(mstar):
    plan = json.loads(mstar("plan", "cosmos3_nano_4gpu", "--json")[1])
    assert plan["instances"][0]["cfg_groups"] == [[0, 2], [1, 3]]
    assert plan["groups"] == [[0, 1], [0, 1, 2, 3], [0, 2], [1, 3], [2, 3]]
    assert "TP 1 x SP 2 x CFG 2" in mstar("plan", "cosmos3_nano_4gpu", "--explain")[1]


def test_plan_json(mstar):
    code, output, _ = mstar("plan", "--config", "cosmos3_nano_tp2_sp2", "--json")
    plan = json.loads(output)
    assert (code, plan["world_size"], plan["strategy"]) == (0, 4, "two_pass")
    assert plan["groups"] == [[0, 1], [0, 2], [1, 3], [2, 3]]
    assert plan["instances"][0] == {
        "nodes": ["dit"],
        "ranks": [0, 1, 2, 3],
        "tp_groups": [[0, 1], [2, 3]],
        "sp_groups": [[0, 2], [1, 3]],
    }
    steps = [(step["kind"], step["ranks"]) for step in plan["ranks"][2]["steps"]]
    assert steps[:4] == [("stand_in", [2]), ("twin", [0, 2]), ("stand_in", [2]), ("twin", [2, 3])]
    assert steps[4:] == [("device", group) for group in plan["groups"]]


def test_plan_gives_each_replica_its_own_domain_and_steps(mstar):
    _, output, errors = mstar("plan", "cosmos3_nano_tp2_replicas2", "--json")
    plan = json.loads(output)
    assert [(each["ranks"], each["groups"]) for each in plan["domains"]] == [
        ([0, 1], [[0, 1]]),
        ([2, 3], [[2, 3]]),
    ]
    assert plan["ranks"][3]["steps"] == [{"kind": kind, "ranks": [2, 3]} for kind in ("twin", "device")]
    assert (plan["warnings"], errors) == ([], "")
    text = mstar("plan", "cosmos3_nano_tp2_replicas2", "--explain")[1]
    assert "domain 1  (2, 3)  dit, vae_decoder, vae_encoder" in text
    assert "  rank 3\n    step 1: the twin of (2, 3)" in text


def test_plan_and_serve_warn_of_a_vae_that_two_replicas_share(mstar, served):
    for command in (["plan"], ["serve", "--port", 0]):
        code, _, errors = mstar(*command, "cosmos3_tiny_tp2_replicas2", "--set", "node_groups.1.ranks=[0]")
        assert code == 0
        assert "rank 0 and rank 1 is a single point of failure for the 2 replicas of dit" in errors


def test_serve_launches_nothing_that_the_deadlock_check_finds_to_hang(mstar, served, monkeypatch):
    steps_in_order = deadlock.steps_in_order
    monkeypatch.setattr(deadlock, "steps_in_order", lambda _, *rest: steps_in_order("interleaved", *rest))
    code, _, errors = mstar("serve", "cosmos3_tiny_tp2_sp2", "--port", 0)
    assert (code, served) == (2, {})
    assert "the groups would not start on cpu" in errors and "rank 0 waits at the twin of (0, 2)" in errors


def test_plan_for_xpu_is_mixed_and_refuses_two_pass(mstar):
    plan = json.loads(mstar("plan", "cosmos3_nano_tp2", "--json", "--device", "xpu")[1])
    assert plan["ranks"][0]["steps"] == [{"kind": "mixed", "ranks": [0, 1]}]
    code, _, errors = mstar("plan", "cosmos3_nano_tp2", "--device", "xpu", "--set", "group_strategy=two_pass")
    assert code == 2
    assert "gloo has no xpu backend" in errors


def test_plan_explains_the_planned_order_and_one_that_hangs(mstar):
    assert "it starts" in mstar("plan", "cosmos3_nano_tp2_sp2", "--explain")[1]
    assert "it hangs" in mstar("plan", "cosmos3_nano_tp2_sp2", "--explain", "--order", "interleaved")[1]


@pytest.mark.parametrize(("given", "release"), [("2.16", "2.16"), ("2.11.0+cu130", "2.11")])
def test_plan_explains_one_torch_release(mstar, given, release):
    output = mstar("plan", "cosmos3_nano_tp2_sp2", "--torch", given)[1]
    assert output.endswith(f"On torch {release} it starts.\n")


def test_plan_knows_the_published_shapes_at_any_revision(mstar):
    pinned = mstar("plan", "cosmos3_nano_tp2", "--checkpoint", "nvidia/Cosmos3-Nano@v1.0")[1]
    assert "GB of weights" in pinned and pinned == mstar("plan", "cosmos3_nano_tp2")[1]


def test_plan_shows_hosts_and_warns_where_tp_crosses_them(mstar):
    _, output, errors = mstar("plan", "cosmos3_nano_tp2_sp2", "--nnodes", 2)
    assert "rank 2 on host 1" in output
    assert "crosses hosts" not in errors
    assert "the TP group (0, 1, 2, 3) crosses hosts" in mstar("plan", "cosmos3_nano_tp4", "--nnodes", 2)[2]
    assert mstar("plan", "cosmos3_nano_tp4", "--nnodes", 3)[::2] == (
        2,
        "error: --nnodes: 4 ranks do not divide among 3 hosts\n",
    )


def test_plan_takes_any_model_and_graph_walks(mstar, tmp_path):
    code, output, _ = mstar("plan", config_path(WALKS | {"model": "bagel"}, tmp_path), "--json")
    assert code == 0
    assert [each.get("graph_walks") for each in json.loads(output)["instances"]] == [
        ["prefill"],
        ["image_gen"],
        None,
    ]


def test_configs_and_schema(mstar):
    assert [line.split()[0] for line in mstar("configs")[1].splitlines()] == list(bundled_configs())
    assert set(json.loads(mstar("schema")[1])["required"]) == {"model", "node_groups"}


@pytest.mark.parametrize(
    ("arguments", "model", "world_size"),
    [
        ([], "cosmos3_demo", 4),
        (["cosmos3"], "cosmos3", 1),
        (["cosmos3_super"], "cosmos3_super", 2),
        (["cosmos3_super", "--config", "cosmos3_nano_tp4"], "cosmos3_super", 4),
    ],
)
def test_m_stars_launch_lines(mstar, served, arguments, model, world_size):
    code, _, errors = mstar("serve", *arguments, "--port", 0, "--tensor-comm-protocol", "SHM", "--log-stats")
    assert (code, served["config"].model, served["config"].world_size) == (0, model, world_size)
    assert errors.count("have no effect here: --tensor-comm-protocol, --log-stats") == 1


def test_m_stars_other_flags_share_the_one_notice(mstar, served):
    flags = "--log-stats-file", "stats", "--mooncake-port", 8080, "--enable-nvtx", "--rust-frontend"
    code, _, errors = mstar("serve", "--port", 0, *flags)
    assert code == 0
    assert "no effect here: --log-stats-file, --mooncake-port, --enable-nvtx, --rust-frontend" in errors


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "8"}, "one per host, without torchrun"),
        ({"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "8(x2)"}, "one per host, with srun"),
        ({"SLURM_LOCALID": "0", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, "choose another"),
    ],
)
def test_a_launch_for_each_gpu_is_told_to_launch_one_per_host(mstar, served, monkeypatch, variables, advice):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, errors = mstar("serve", "--port", taken.getsockname()[1])
    assert code == 1 and advice in errors.splitlines()[-1]


def test_the_flags_for_gateways_and_browsers(mstar, served, monkeypatch):
    monkeypatch.setattr(serve, "_run", lambda *given: served.update(settings=given[5]))
    origins = "--allowed-origins", '["https://A.example/"]', "--allowed-origins", "http://b:1,http://c"
    assert mstar("serve", "--port", 0, "--root-path", "llm/", *origins)[0] == 0
    settings = served["settings"]
    assert settings.allowed_origins == ("https://a.example", "http://b:1", "http://c")
    assert settings.root_path == "/llm" and settings.keep_alive_s > 90
    for flag, value in (("--root-path", "http://a/b"), ("--allowed-origins", "a.example")):
        code, _, errors = mstar("serve", "--port", 0, flag, value)
        assert code == 2 and flag in errors


def test_mstar_serve_does_not_start_without_a_key(mstar, served, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["mstar-serve", "--config", "cosmos3_tiny", "--port", "0"])
    monkeypatch.setattr(serve, "load_model", None)  # which may download
    with pytest.raises(SystemExit, match="2"):
        serve_main()
    errors = capsys.readouterr().err
    assert "--api-key" in errors and "--no-auth" in errors and not served


@pytest.mark.parametrize(
    ("flags", "key", "hosts", "warning"),
    [
        ("--host localhost", None, (), None),
        ("--no-auth", None, (), None),
        ("--allowed-hosts A.example.,b --allowed-hosts c", None, ("a.example", "b", "c"), None),
        ("--host 0.0.0.0 --no-auth", None, ("*",), "anyone who reaches 0.0.0.0"),
        ("--host 0.0.0.0 --no-auth --allowed-hosts a", None, ("a",), "anyone who reaches 0.0.0.0"),
        ("--host 0.0.0.0 --api-key k --no-auth", "k", (), None),
        ("--api-key k --allowed-hosts a", "k", ("a",), "--allowed-hosts has no effect"),
        ("--host 0.0.0.0 --nnodes 2 --node-rank 1 --master-addr localhost", None, ("*",), None),
    ],
)
def test_who_may_call(mstar, served, monkeypatch, flags, key, hosts, warning):
    monkeypatch.setenv("MSTAR_CLUSTER_TOKEN", "secret")
    monkeypatch.setattr(serve, "_listen", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(serve, "_run", lambda *given: served.update(settings=given[5]))
    code, _, errors = mstar("serve", *flags.split())
    assert (code, served["settings"].api_key, served["settings"].allowed_hosts) == (0, key, hosts)
    assert warning in errors if warning else "anyone" not in errors


def test_serve_says_where_it_cannot_honour_graph_walks(mstar, served, tmp_path):
    code, _, errors = mstar("serve", config_path(WALKS, tmp_path))
    assert code == 2
    assert "graph_walks gives dit two meshes on rank 0 and rank 1" in errors
    first, second, decoder = WALKS["node_groups"]
    disjoint = WALKS | {"node_groups": [first, second | {"ranks": [2, 3]}, decoder]}
    code, _, errors = mstar("serve", config_path(disjoint, tmp_path), "--port", 0)
    assert code == 0
    assert "cannot honour the split of dit" in errors


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["no_such_file.yaml"], {}, "no_such_file.yaml"),
        (["--set", "model=cosmos"], {}, "did you mean cosmos3"),
        (["--set", "model=no.such:Model"], {}, "cannot import no.such:Model"),
        (["--set", "node_groups.0.node_names=[ditt]"], {}, "did you mean dit"),
        (["--host", "0.0.0.0"], {}, "--no-auth"),
        (["--host", "::", "--allowed-hosts", "a"], {}, "--no-auth"),
        (["--host", "a..b"], {}, "--host: cannot listen"),
        (["--allowed-hosts", "a.example:8000"], {}, "no scheme or port"),
        (["--allowed-hosts", "*.example"], {}, "--allowed-hosts"),
        (["--api-key", " "], {}, "API key"),
        ([], {"MSTAR_API_KEY": ""}, "API key"),
        ([], {"MSTAR_CLUSTER_TOKEN": ""}, "MSTAR_CLUSTER_TOKEN is empty"),
        (["--nnodes", "2", "--node-rank", "0"], {}, "needs --master-addr and MSTAR_CLUSTER_TOKEN"),
        (["--node-rank", "1"], {}, "needs --nnodes of at least 2"),
        (["--timeout", "nan"], {}, "--timeout"),
        (["--gpus", "0,0"], {}, "--gpus"),
        (["--log-level", "loud"], {}, "--log-level"),
    ],
)
def test_bad_arguments_are_exit_2_with_the_cause(mstar, served, monkeypatch, arguments, environment, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    code, _, errors = mstar("serve", *arguments, "--port", 0)
    assert code == 2
    assert message in errors
    assert "Traceback" not in errors
