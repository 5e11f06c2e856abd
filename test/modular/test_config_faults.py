"""What is wrong or ambiguous is refused with file, line, field and the mend."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from mstar.config import ConfigError, DeploymentConfig, load_config

CLEAN = """\
model: cosmos3
node_groups:
  - node_names: [dit]
    ranks: [0, 1, 2, 3]
    tp_size: 2
  - node_names: [vae]
    ranks: [0]
"""


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MSTAR_DIST_TIMEOUT_S", raising=False)


def faults(content, *overrides, **options):
    Path("d.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ConfigError) as caught:
        load_config("d.yaml", overrides, **options)
    return str(caught.value).splitlines()


def places(lines):
    return [": ".join(line.split(": ")[:2]) for line in lines]


def placement(config):
    placed = [(at, node) for at, each in enumerate(config.node_groups) for node in each.node_names]
    missing = {"dit", "vae"} - {node for _, node in placed}
    return [f"node_groups: {node} is on no rank" for node in sorted(missing)] + [
        f"node_groups[{at}].node_names: no node {node}" for at, node in placed if node not in ("dit", "vae")
    ]


@pytest.mark.parametrize(
    ("clean", "written", "start", "mend"),
    [
        ("tp_size", "tp_szie", "5: node_groups[0].tp_szie", "did you mean tp_size?"),
        ("tp_size", "tensor_parallel_size", "5: node_groups[0].tensor_", "did you mean tp_size?"),
        ("ranks: [0]", "rank: 0", "7: node_groups[1].rank", "did you mean ranks?"),
        ("    ranks: [0]\n", "", "6: node_groups[1].ranks", "missing"),
        ("tp_size: 2", "tp_size: 2\n    tp_size: 4", "6: node_groups[0].tp_size", "first on line 5"),
        ("    tp_size", "\ttp_size", "5: the line is indented with a tab", "use spaces"),
        ("    tp_size", "\xa0\xa0\xa0\xa0tp_size", "5: the line is indented with a no-break", "use spaces"),
        ("tp_size: 2", "tp_size: true", "5: node_groups[0].tp_size", "true is not a whole number"),
        ("tp_size: 2", "tp_size: 1.5", "5: node_groups[0].tp_size", "1.5 is not a whole number"),
        ("tp_size: 2", "tp_size: 0", "5: node_groups[0].tp_size", "1 or more"),
        (
            "tp_size: 2",
            "tp_size: 3",
            "4: node_groups[0].ranks",
            "4 ranks do not divide by tp_size 3 x sp_size 1",
        ),
        ("2, 3]", "2, 2]", "4: node_groups[0].ranks", "repeats rank 2"),
        ("[0]", "[-1]", "7: node_groups[1].ranks", "rank -1 is negative"),
        ("[0]", "[true]", "7: node_groups[1].ranks", "true is not a rank"),
        ("[0]", "[5]", "7: node_groups[1].ranks", "no entry has rank 4;"),
        ("[0]", "3-0", "7: node_groups[1].ranks", "write 0-3"),
        ("[0]", "0:3", "7: node_groups[1].ranks", "write [0, 1, 2, 3] or 0-3"),
        ("[0]", "0 -1", "7: node_groups[1].ranks", "not a rank"),
        ("[0]", "[]", "7: node_groups[1].ranks", "at least one rank"),
        ("[0]", "0-999999999", "7: node_groups[1].ranks", "the limit is 4096 ranks"),
        ("[0]", "\n    - 0\n      - 3", "8: node_groups[1].ranks[0]", "line up the dashes"),
        ("[vae]", "[vae, dit]", "7: node_groups[1].ranks", "dit is given two meshes on rank 0"),
        ("[vae]", "[dit]\n    graph_walks: a", "8: node_groups[1].ranks", "two meshes"),
        ("[vae]", "[vae, vae]", "6: node_groups[1].node_names", "list it once"),
        ("[vae]", "vae dit", "6: node_groups[1].node_names", "[first, second]"),
        ("[vae]", "[no]", "6: node_groups[1].node_names", "put it in quotes"),
        ("cosmos3", "\u201ccosmos3\u201d", "1: model", "curly quotes"),
        ("cosmos3", "!env MODEL", "1: model", "the tag !env"),
        ("cosmos3", "{{ model }}", "1: model", "template"),
        ("cosmos3", "*name", "1: model", "define &name first"),
        ("cosmos3", "${MODEL}", "1: model", "none is expanded"),
        ("model: ", "model:\xa0", "2: this is not valid YAML", "no-break space"),
        ("model: ", "```yaml\nmodel: ", "1: this is not valid YAML", "Markdown fence"),
        ("model: ", "// ours\nmodel: ", "2: this is not valid YAML", "comments start with #"),
        ("2, 3]", "2, 3", "5: this is not valid YAML", "bracket from line 4"),
    ],
)
def test_a_fault_in_place(clean, written, start, mend):
    (line,) = faults(CLEAN.replace(clean, written))
    assert line.startswith(f"d.yaml:{start}")
    assert mend in line


@pytest.mark.parametrize(
    ("added", "field", "mend"),
    [
        ("dist_timeout_s: 1:30", "dist_timeout_s", "not a number of seconds"),
        ("dist_timeout_s: .inf", "dist_timeout_s", "out of range"),
        ("max_restarts: 010", "max_restarts", "8 in YAML 1.1 and 10 in YAML 1.2"),
        ("max_restarts: no", "max_restarts", "false is not a whole number"),
        ("max_seq_len: 8,192", "max_seq_len", "in digits"),
        ("checkpoint: 1.10", "checkpoint", "put it in quotes"),
        ('checkpoint: "C:\\new"', "checkpoint", "single quotes"),
        ("device: cuda:1", "device", "--gpus"),
        ("shared_memory: maybe", "shared_memory", "neither true nor false"),
        ("tp_size: 2", "tp_size", "belongs in an entry of node_groups"),
        ("max_n: 2", "max_n", "belongs under limits"),
        ("port: 80", "port", "--port"),
        ("limits: 3", "limits", "its keys are max_body_bytes"),
        ("limits: {max_stesp: }", "limits.max_stesp", "did you mean max_steps?"),
        ("limts: &l {}\nresults: *l", "limts", "did you mean limits?"),
        ("model_kwargs: {a: [.nan]}", "model_kwargs", "a[0] is nan"),
        ("model_kwargs: {a: 1, 'a': 2}", "model_kwargs.a", "duplicate key"),
        ("model_kwargs: {a: !!set {b}}", "model_kwargs.a", "the tag !!set"),
        ("model_kwargs: {<<: 1}", "model_kwargs", "mappings only"),
        ("model_kwargs: &a {b: *a}", "model_kwargs.b", "no anchor"),
        ("--- {model: other}", "a second document", "one deployment"),
        ("\x00", "character U+0000", "remove it"),
    ],
)
def test_a_faulty_last_line(added, field, mend):
    (line,) = faults(CLEAN + added)
    assert line.startswith(f"d.yaml:8: {field}")
    assert mend in line


def test_bytes_that_are_no_text_are_refused_in_a_value():
    (line,) = faults((CLEAN + "checkpoint: /data/café").encode("cp1252"))
    assert line.startswith("d.yaml:8: checkpoint") and line.endswith("save the file as UTF-8")


def test_all_faults_come_at_once_in_the_order_of_the_file():
    text = """\
model: cosmos3
device: gpu
device: tpu
node_groups:
  - node_names: [dit, dti]
    ranks: 0-2
    tp_szie: 2
    sp_size: 2
  - node_names: dit
    ranks: [1, 5, 5]
\ttp_size: true
"""
    lines = faults(text.replace("\n", "\r\n").encode("utf-16"), "limits.max_n=0", check=placement)
    assert places(lines) == [
        "d.yaml:3: device",
        "d.yaml:4: node_groups",
        "d.yaml:5: node_groups[0].node_names",
        "d.yaml:6: node_groups[0].ranks",
        "d.yaml:7: node_groups[0].tp_szie",
        *["d.yaml:10: node_groups[1].ranks"] * 3,
        "d.yaml:11: the line is indented with a tab; use spaces",
        "d.yaml:11: node_groups[1].tp_size",
        "--set limits.max_n: limits.max_n",
    ]


def test_the_check_of_an_otherwise_good_file():
    assert faults(CLEAN.replace("[vae]", "[vea]"), check=placement) == [
        "d.yaml:2: node_groups: vae is on no rank",
        "d.yaml:6: node_groups[1].node_names: no node vea",
    ]


def test_a_check_may_raise():
    def check(config):
        raise ConfigError(f"model: there is no model {config.model}")

    assert places(faults(CLEAN + "dtype: int4", check=check)) == ["d.yaml:1: model", "d.yaml:8: dtype"]


def test_names_that_cannot_be_read_are_not_called_unplaced():
    text = CLEAN.replace("node_names: [vae]", "node_name: [vae]")
    assert places(faults(text, check=placement)) == ["d.yaml:6: node_groups[1].node_name"]


def test_json_has_lines_too():
    text = '{\n"model": "m",\n"model": "n",\n"node_groups": [{"node_names": "a",\n"ranks": [0, 0]}]}'
    assert places(faults(text)) == ["d.yaml:3: model", "d.yaml:5: node_groups[0].ranks"]
    assert faults("// ours\n" + text)[-1].endswith("JSON has none")


@pytest.mark.parametrize(
    ("override", "start"),
    [
        ("limits", "--set limits: write KEY=VALUE"),
        ("limits.max_m=2", "--set limits.max_m: limits.max_m: unknown key; did you mean max_n?"),
        ("node_groups.0.tp_size=3", "--set node_groups.0.tp_size: node_groups[0].ranks: 4 ranks do not"),
        (
            "node_groups.5.tp_size=1",
            "--set node_groups.5.tp_size: node_groups[5].tp_size: there is no item 5",
        ),
        ("node_groups.tp_size=1", "--set node_groups.tp_size: node_groups.tp_size: a list has no key"),
        ("node_groups.0.ranks=[0, 1", "--set node_groups.0.ranks: this is not valid"),
        ("model.name=x", "--set model.name: model.name: 'cosmos3' has no key name"),
    ],
)
def test_a_fault_in_an_override_names_the_flag(override, start):
    (line,) = faults(CLEAN, override)
    assert line.startswith(start)


def test_a_fault_in_a_flag_names_the_flag():
    lines = faults(CLEAN + "device: cpu", device="gpu", checkpoint="")
    assert [line.split(":")[0] for line in lines] == ["--checkpoint", "--device"]


def test_a_bad_timeout_in_the_environment_names_the_variable(monkeypatch):
    monkeypatch.setenv("MSTAR_DIST_TIMEOUT_S", "10m")
    (line,) = faults(CLEAN + "dist_timeout_s: 5")
    assert line.startswith("MSTAR_DIST_TIMEOUT_S: '10m' is not a number of seconds")


ALIASES = "x-0: &a0 [0, 0]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 28))
CHAIN = "x-0: &a0 [0]\n" + "".join(f"x-{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 40))
ENTRIES = "model: m\nnode_groups: [&e {node_names: a, ranks: 0-%d}%s]"


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        pytest.param(CLEAN + "#" * 2**20, "limit of 1 MiB", id="size"),
        pytest.param(CLEAN + "kv_cache: " + "[" * 100_000, "limit of 32 levels", id="nesting"),
        pytest.param(CLEAN + CHAIN, "limit of 32 levels", id="nesting by aliases"),
        pytest.param(CLEAN + ALIASES, "limit of 50000 values", id="aliases"),
        pytest.param(f"a: &a {'x' * 9999}\nb: [{'*a, ' * 999}]", "limit of 50000 values", id="long aliases"),
        pytest.param(ENTRIES % (0, ", *e" * 1024), "the limit is 1024", id="entries"),
        pytest.param(ENTRIES % (4095, ", *e" * 999), "limit of 65536 ranks", id="ranks"),
        pytest.param("# nothing\n", "the file is empty", id="empty"),
        pytest.param("- a\n", "the file holds a list", id="list"),
    ],
)
def test_a_file_that_is_refused_whole(text, limit):
    (line,) = faults(text)
    assert line.startswith("d.yaml") and limit in line


def test_a_file_that_is_not_there():
    with pytest.raises(ConfigError, match="did you mean the bundled cosmos3_nano_tp2"):
        load_config("configs/cosmos3_nano_tp2.yml")
    with pytest.raises(ConfigError, match="this is a folder"):
        load_config(".")


@pytest.mark.parametrize(
    ("entries", "fault"),
    [
        ([{"ranks": [0, 0]}], "repeats rank 0"),
        ([{"ranks": [0, 2]}], "no entry has rank 1"),
        ([{"ranks": "0-2", "sp_size": 2}], "3 ranks do not divide"),
        ([{"ranks": 0, "tp_size": True}], "true is not"),
        ([{"ranks": range(10**12)}], "the limit is 4096"),
        ([{"ranks": 0, "graph_walks": ["a", "b"]}, {"ranks": 0, "graph_walks": "b"}], "two meshes"),
    ],
)
def test_the_rules_hold_in_python(entries, fault):
    with pytest.raises(ValidationError, match=fault):
        DeploymentConfig(model="m", node_groups=[{"node_names": "dit", **each} for each in entries])


PIECES = [
    *"[]{}:,-#&*!?|>'\"\\\t\n %@0",
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "\n---\n",
    "1e999",
    "\\U",
    "9" * 5000,
]


@settings(max_examples=200, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, len(CLEAN)), st.sampled_from(PIECES)), max_size=4))
def test_a_damaged_file_is_refused_or_reaches_a_worker_unchanged(insertions):
    text = CLEAN
    for at, piece in insertions:
        text = text[:at] + piece + text[at:]
    Path("d.yaml").write_text(text)
    try:
        config = load_config("d.yaml", check=placement)
    except ConfigError as error:
        assert all(line.startswith("d.yaml:") for line in str(error).splitlines())
    else:
        assert DeploymentConfig.model_validate_json(config.model_dump_json()) == config
