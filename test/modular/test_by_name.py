"""A checkpoint's name in place of a deployment file. The devices are a double."""

import json

import pytest

from mstar.cli import by_name
from mstar.cli.by_name import Devices, choose_deployment, names_a_checkpoint
from mstar.config import load_config
from test.support import cosmos3, llama, pipelines, published
from test.support.cosmos3_ranks import open_model


@pytest.fixture
def devices(monkeypatch):
    def show(count, gigabytes=80):
        found = Devices("cuda", count, gigabytes * 10**9)
        for module in "by_name", "suggest":
            monkeypatch.setattr(f"mstar.cli.{module}.visible_devices", lambda _: found)

    return show


@pytest.fixture(scope="module")
def a14b(tmp_path_factory):
    name = "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
    return str(published.wan_configs_of(name, tmp_path_factory.mktemp("copy") / name))


@pytest.mark.parametrize(
    "typo", ["cosmos3_nanno", "configs/cosmos3_nanno", "mine/cosmos3_nanno.yaml", "own/cosmos3_nanno"]
)
def test_a_mistyped_config_gets_the_nearest_name_and_starts_no_download(mstar, typo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own").mkdir()
    (tmp_path / "own/other.yml").touch()
    monkeypatch.delattr("mstar.checkpoint.hub.find_snapshot")
    code, _, errors = mstar("serve", typo)
    assert code == 2 and "did you mean the bundled cosmos3_nano?" in errors


def test_a_hub_id_is_one_whatever_it_resembles():
    assert all(map(names_a_checkpoint, ["nvidia/Cosmos3-Nano", "Wan-AI/Wan2.1-T2V-1.3B-Diffusers@main"]))


def test_the_files_say_which_family_it_is(tmp_path):
    llama.save_checkpoint(tmp_path, "qwen3")
    folders = tmp_path, cosmos3.checkpoint(), pipelines.checkpoint("wan_image"), pipelines.checkpoint("flux")
    chosen = [choose_deployment(str(each), (), 1) for each in folders]
    assert [each["model"] for each in chosen] == ["llama", "cosmos3", "wan", "diffusers"]
    assert all(entry["ranks"] == [0] for each in chosen for entry in each["node_groups"])
    assert choose_deployment(str(folders[2]), ["model=diffusers"], 1)["node_groups"][0]["node_names"] == [
        "pipeline"
    ]


def test_a_published_checkpoint_gets_its_bundled_file_for_those_devices(a14b, devices, caplog, tmp_path):
    devices(4)
    with caplog.at_level("INFO", "mstar"):
        choose_deployment(a14b, (), 2)
    (file := tmp_path / "saved.yaml").write_text("\n".join(caplog.messages[1:]))
    saved, bundled = load_config(file), load_config("wan22_t2v_a14b_8gpu")
    assert (saved.node_groups, saved.request_defaults) == (bundled.node_groups, {"flow_shift": 12})


def test_a_renamed_copy_gets_its_makers_shift_unless_it_has_chosen_one(tmp_path):
    chosen = pipelines.edited("wan_experts", tmp_path, {"scheduler/scheduler_config.json": {"flow_shift": 7}})
    assert "request_defaults" not in by_name.fields_of(str(chosen))
    assert by_name.fields_of(str(pipelines.checkpoint("wan_experts")))["request_defaults"] == {
        "flow_shift": 12
    }


def test_wans_720p_checkpoint_is_known_by_its_name(tmp_path):
    fields = choose_deployment(
        str(pipelines.edited("wan_image", tmp_path / "Wan2.1-I2V-14B-720P", {})), (), 1
    )
    defaults = open_model(fields).field_defaults("video")
    assert (defaults["size"], defaults["flow_shift"]) == ("1280x720", 5)


def test_a_pipeline_that_cannot_run_in_bfloat16_gets_float32():
    dtypes = [
        by_name.fields_of(str(pipelines.checkpoint(x))).get("dtype") for x in ("ddpm", "stable_diffusion")
    ]
    assert dtypes == ["float32", None]


def test_smaller_devices_get_a_mesh_that_fits_or_the_reason(mstar, a14b, devices):
    devices(4, 48)
    assert json.loads(mstar("plan", a14b, "--json")[1])["instances"][0]["tp_groups"][0][1:]
    assert "tp_size" in mstar("suggest", a14b)[1]
    devices(1, 10)
    code, _, errors = mstar("serve", a14b)
    assert code == 2 and "no mesh fits" in errors


def test_a_stock_pipeline_gets_a_replica_on_each_device(devices):
    devices(3)
    (entry,) = choose_deployment(str(pipelines.checkpoint("flux")), (), 1)["node_groups"]
    assert entry == {"node_names": ["pipeline"], "ranks": [0, 1, 2]}


def test_the_probe_of_devices_finds_none_here(monkeypatch):
    monkeypatch.setattr(by_name, "built_for", lambda: "cuda")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert by_name.visible_devices("auto") == Devices()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["{parent}"], "did you mean {parent}/"),
        (["{folder}", "--checkpoint", "other"], "is a checkpoint already"),
        (["{folder}", "--watch-config"], "no file to watch"),
        (["{folder}/model_index.json"], "name a folder"),
        (["https://huggingface.co/owner/name/tree/main"], "by its id, owner/name"),
        (["diffusers"], "name one with --checkpoint"),
    ],
)
def test_what_cannot_be_served_by_name_says_why(mstar, arguments, words):
    names = {"folder": pipelines.checkpoint("ddpm"), "parent": pipelines.checkpoint("ddpm").parent}
    code, _, errors = mstar("serve", *(each.format(**names) for each in arguments))
    assert code == 2 and words.format(**names) in errors, errors
