"""Checkpoints as people store them: which weights are loaded, and what is said before any rank starts."""

import contextlib
import json
import shutil
import socket
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file

from mstar.checkpoint import hub
from mstar.checkpoint.locate import download
from mstar.config import ConfigError, DeploymentConfig
from mstar.layers.weights import Weights
from mstar.models.inspection import inspect_checkpoint
from mstar.models.registry import load_model
from test.support import cosmos3, llama
from test.support.hub import COMMIT, REPO, serving

NORM = "model.norm.weight"
DIFFUSERS = "diffusion_pytorch_model"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"
NODES = {"llama": ["LLM"], "cosmos3": ["dit", "vae_decoder"]}


def prepare(source, family="llama", nodes=None, **fields):
    """What a host does before its ranks start, and then its first rank. Returns the folder."""
    groups = [{"node_names": NODES[family], "ranks": [0]}]
    model = load_model(DeploymentConfig(model=family, checkpoint=str(source), node_groups=groups, **fields))
    checkpoint, nodes = model.prepare(), nodes or NODES[family]
    files = inspect_checkpoint(model, checkpoint, nodes)
    download(checkpoint, [file for node in nodes for file in files[node]], lambda *_: None)
    return Path(checkpoint.folder)


def norm_in(folder, stem="model"):
    return Weights(folder, stem, torch.device("cpu"), torch.float32).whole(NORM, 48)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model = llama.save_checkpoint(folder, "llama")
    llama.save_tokenizer(folder)
    return folder, model


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


@pytest.fixture
def norm(original):
    return original[1].model.norm.weight.detach()


@pytest.fixture
def pipeline(tmp_path):
    return cosmos3.edited_checkpoint(tmp_path / "pipeline", {})


def add_shards(folder, stem="model", index=None):
    """An index and a shard with other values than the single file."""
    tensors = {key: value + 1 for key, value in load_file(folder / f"{stem}.safetensors").items()}
    save_file(tensors, shard := folder / f"{stem}-00001-of-00001.safetensors", {"format": "pt"})
    listing = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard.name)}
    (folder / (index or f"{stem}.safetensors.index.json")).write_text(json.dumps(listing))
    return shard


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_beside_shards_a_text_model_loads_what_transformers_does(folder, norm, caplog):
    from transformers import AutoModelForCausalLM

    add_shards(folder)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(folder).model.norm.weight, norm)
    assert torch.equal(norm_in(prepare(folder)), norm)
    assert "both model.safetensors and model.safetensors.index.json" in caplog.text


def test_beside_shards_a_pipeline_loads_what_diffusers_does(pipeline, caplog):
    from diffusers import AutoencoderKLWan

    add_shards(pipeline / "vae", DIFFUSERS)
    theirs = AutoencoderKLWan.from_pretrained(pipeline / "vae").quant_conv.bias
    ours = Weights(prepare(pipeline, "cosmos3") / "vae", DIFFUSERS, torch.device("cpu"), torch.float32)
    assert torch.equal(ours.whole("quant_conv.bias", len(theirs)), theirs)
    assert f"both {DIFFUSERS}.safetensors.index.json and {DIFFUSERS}.safetensors" in caplog.text


@pytest.mark.parametrize("max_shard_size", ["1GB", "50KB"])
def test_a_variant_loads_only_where_there_is_nothing_else(original, folder, norm, caplog, max_shard_size):
    original[1].save_pretrained(folder, variant="bf16", max_shard_size=max_shard_size)
    save_file({NORM: norm + 1}, folder / "model.safetensors")
    save_file({NORM: norm + 2}, folder / "model.fp16.safetensors")
    assert torch.equal(norm_in(prepare(folder)), norm + 1) and "only variants" not in caplog.text
    (folder / "model.safetensors").unlink()
    assert torch.equal(norm_in(prepare(folder)), norm) and "bf16" in caplog.messages[-1]


def test_a_variants_index_in_the_old_place(folder, norm):
    add_shards(folder, index="model.safetensors.fp16.index.json")
    (folder / "model.safetensors").unlink()
    assert torch.equal(norm_in(prepare(folder)), norm + 1)


def test_a_shard_says_which_tensors_it_has(folder, norm):
    shard = add_shards(folder)
    (folder / "model.safetensors").unlink()
    edit_json(folder / "model.safetensors.index.json", weight_map={"lm_head.weight": shard.name})
    assert torch.equal(norm_in(prepare(folder)), norm + 1)


def test_the_config_may_name_the_weights(folder, norm):
    from test.support.llama_ranks import Driver, mesh_view

    edit_json(folder / "config.json", transformers_weights=add_shards(folder).name)
    node = Driver(mesh_view(0, [0], 1, 1), prepare(folder)).node
    assert torch.equal(node.transformer.norm.weight, norm + 1)


def test_of_tied_tensors_only_the_head_may_be_stored(folder):
    from transformers import AutoModelForCausalLM

    from test.support.llama_ranks import Driver, mesh_view

    tensors = load_file(folder / "model.safetensors")
    del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", tie_word_embeddings=True)
    ours = Driver(mesh_view(0, [0], 1, 1), prepare(folder)).node.transformer
    theirs = AutoModelForCausalLM.from_pretrained(folder).model.embed_tokens.weight
    assert ours.head is ours.embedding and torch.equal(ours.embedding.weight, theirs)


DAMAGES = {
    "git lfs pull": lambda file: file.write_text(POINTER),
    "link to ../../blobs/1a2b.*cp -rL": lambda file: file.unlink() or file.symlink_to("../../blobs/1a2b"),
    "empty": lambda file: file.write_bytes(b""),
    "not a regular file": lambda file: file.unlink() or file.mkdir(),
}


@pytest.mark.parametrize("cause", DAMAGES)
@pytest.mark.parametrize(
    "name",
    ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json", "chat_template.jinja"],
)
def test_a_file_that_is_not_what_its_name_says(folder, name, cause):
    add_shards(folder)  # which must not take the place of a broken file
    DAMAGES[cause](folder / name)
    with pytest.raises(ConfigError, match=f"^checkpoint: cannot read .*{name}: .*{cause}"):
        prepare(folder)


@pytest.mark.parametrize(
    ("names", "cure"),
    [
        (["pytorch_model.bin"], "only pytorch_model.bin.*save_pretrained"),
        (["adapter_config.json", "adapter_model.safetensors"], "merge_and_unload"),
        (["model-00001-of-00002.safetensors", "model.bf16-00001-of-00002.safetensors"], "fetch the index"),
        (["consolidated.safetensors"], "only consolidated.safetensors"),
        (["model.ema.safetensors", "model.non_ema.safetensors"], "ema, non_ema; keep one"),
        (["training_args.bin"], "download the weights"),
    ],
)
def test_what_stands_in_place_of_weights_is_named(folder, names, cure):
    (folder / "model.safetensors").unlink()
    for name in names:
        (folder / name).write_text("{}")
    with pytest.raises(ConfigError, match=cure):
        prepare(folder)


@pytest.mark.parametrize(
    "name",
    ["pytorch_lora_weights.safetensors", "adapter_config.json", "adapter_model.bin", "style.safetensors"],
)
def test_an_adapter_beside_the_weights_stops_the_start(folder, pipeline, name):
    for family, root, below in (
        ("llama", folder, ""),
        ("cosmos3", pipeline, ""),
        ("cosmos3", pipeline, "transformer"),
    ):
        save_file({"blocks.0.to_q.lora_A.weight": torch.ones(1)}, file := root / below / name)
        with pytest.raises(ConfigError, match=f"{file} belongs to an adapter.*merge it"):
            prepare(root, family)
        file.unlink()


def test_an_adapter_within_the_weights_stops_the_start(folder):
    tensors = load_file(folder / "model.safetensors") | {"lm_head.lora_B.weight": torch.ones(1)}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"hold an adapter, such as lm_head\.lora_B.*merge it"):
        norm_in(prepare(folder))


def test_a_shard_that_is_cut_short_or_missing(folder):
    shard = add_shards(folder)
    (folder / "model.safetensors").unlink()
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ConfigError, match=f"{shard.name}: it is cut short"):
        prepare(folder)
    shard.unlink()
    with pytest.raises(ConfigError, match=f"{shard.name}: it is missing"):
        prepare(folder)


def test_only_what_this_host_reads_must_be_whole(pipeline):
    (pipeline / "assets").mkdir()
    for name in ("assets/prompt.json", f"sound_tokenizer/{DIFFUSERS}.safetensors"):
        (pipeline / name).write_text(POINTER)
    with pytest.raises(ConfigError, match=r"git lfs pull.*enable_sound=false"):
        prepare(pipeline, "cosmos3")
    prepare(pipeline, "cosmos3", model_kwargs={"enable_sound": False})
    prepare(pipeline, "cosmos3", nodes=["dit"])


def test_the_folder_above_a_checkpoint(folder):
    with pytest.raises(ConfigError, match=f"did you mean the folder {folder}"):
        prepare(folder.parent)


@pytest.fixture
def use_hub(tmp_path, monkeypatch):
    """Points the hub's client at a port on loopback, and at an empty cache."""

    def use(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for name in ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setattr(constants, name, True)
    huggingface_hub.close_session()
    yield use
    huggingface_hub.close_session()


@pytest.fixture
def publish(use_hub, monkeypatch):
    @contextlib.contextmanager
    def published(folder):
        monkeypatch.setattr(hub, "CACHED_TIMEOUT_S", 60)  # the machine may be busy
        with serving(folder) as server:
            use_hub(server.server_port)
            yield server

    return published


@pytest.fixture(params=["silent", "closed", "offline"])
def lose_hub(request, use_hub, monkeypatch):
    """Returns what is then said of the hub."""

    def lose():
        use_hub(port := listener.getsockname()[1])
        if request.param == "offline":
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
            return "HF_HUB_OFFLINE is set"
        if request.param == "silent":
            listener.listen()
            monkeypatch.setattr(hub, "CACHED_TIMEOUT_S", 0.05)
            monkeypatch.setattr(hub, "ANSWER_TIMEOUT_S", 0.05)
        return f"the hub at http://127.0.0.1:{port} did not"

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        yield lose


def test_only_the_files_that_are_read_are_downloaded(folder, norm, publish):
    add_shards(folder)
    for name in ("model.fp16.safetensors", "consolidated.safetensors", "trainer_state.json"):
        (folder / name).write_text("unread")
    with publish(folder) as server:
        assert torch.equal(norm_in(prepare(REPO)), norm)
    assert [name for name in server.downloads if name.endswith(("tensors", "state.json"))] == [
        "model.safetensors"
    ]


def test_a_repository_without_safetensors_is_refused_before_a_download(folder, publish):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with publish(folder), pytest.raises(ConfigError, match=r"only pytorch_model\.bin"):
        prepare(REPO)


def test_a_repository_with_an_adapter_is_refused_before_a_download(folder, publish):
    (folder / "Style-LoRA.safetensors").write_text("unread")
    with publish(folder) as server, pytest.raises(ConfigError, match="belongs to an adapter"):
        prepare(REPO)
    assert not [name for name in server.downloads if name.endswith("tensors")]


def test_a_cache_without_the_sampling_defaults_needs_the_hub(folder, publish, monkeypatch):
    with publish(folder):
        snapshot_download(REPO, ignore_patterns=["generation_config.json"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match=r"lacks its generation_config\.json"):
        prepare(REPO)


@pytest.mark.parametrize("keeps_list", [True, False], ids=["new cache", "old cache"])
def test_a_whole_cache_needs_no_hub(folder, norm, publish, lose_hub, caplog, keeps_list):
    add_shards(folder)
    (folder / "model.safetensors").unlink()
    with publish(folder):
        snapshot = prepare(REPO)
    if not keeps_list:
        shutil.rmtree(snapshot.parent.parent / "trees")
    said = lose_hub()
    for source in (REPO, f"{REPO}@{COMMIT}"):
        assert torch.equal(norm_in(prepare(source)), norm + 1)
        assert said in caplog.messages[-1] and f"{COMMIT} from the cache" in caplog.messages[-1]


def test_without_the_hub_what_the_cache_lacks_is_named(folder, publish, lose_hub, tmp_path):
    add_shards(folder)
    with publish(folder):
        snapshot_download(REPO, ignore_patterns=["model.safetensors"])
    said = lose_hub()
    with pytest.raises(ConfigError, match=rf"{said}.*model\.safetensors: it is missing"):
        prepare(REPO)  # and the older shards are not loaded
    with pytest.raises(ConfigError, match=f"not whole in {tmp_path}/cache, and {said}"):
        prepare("someone/else")


def test_a_cache_with_only_the_tokenizer_does_not_stand_in_for_the_hub(folder, publish, lose_hub):
    with publish(folder):
        snapshot_download(REPO, allow_patterns=["tokenizer*"])
    said = lose_hub()
    with pytest.raises(ConfigError, match=f"not whole in .*{said}"):
        prepare(REPO)


@pytest.mark.parametrize("variant", ["", ".bf16"])
def test_a_cache_that_another_library_filled(pipeline, publish, monkeypatch, variant):
    (pipeline / "assets").mkdir()
    (pipeline / "assets/prompt.json").write_text("{}")
    for file in list(pipeline.rglob("*.safetensors")):
        shutil.copy(file, file.with_suffix(".bf16.safetensors"))
    with publish(pipeline):
        left_out = f"*model{'' if variant else '.bf16'}.safetensors"
        snapshot = snapshot_download(REPO, ignore_patterns=["assets/*", left_out])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert prepare(REPO, "cosmos3") == Path(snapshot)


@pytest.mark.parametrize("below", ["", "snapshots"])
def test_the_caches_own_folder_leads_to_its_snapshot(folder, publish, below):
    with publish(folder):
        snapshot = prepare(REPO)
    with pytest.raises(ConfigError, match=f"give the snapshot {snapshot}, or {REPO} with --cache-dir"):
        prepare(snapshot.parent.parent / below)
    assert prepare(snapshot) == snapshot


def test_blobs_that_have_left_the_cache_come_again(folder, norm, publish):
    with publish(folder):
        shutil.rmtree(prepare(REPO).parent.parent / "blobs")
        assert torch.equal(norm_in(prepare(REPO)), norm)
