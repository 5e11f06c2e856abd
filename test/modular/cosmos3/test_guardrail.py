"""What becomes of a checker's answers and errors, and the guardrail's part in the memory plan."""

import numpy as np
import pytest
import torch

from mstar.config import load_config
from mstar.memory.plan import Planner
from mstar.mesh import Layout
from mstar.models import Refused, Request, ShapeFlags
from mstar.models.cosmos3.guardrail import footprint
from mstar.models.cosmos3.guardrail.files import NVIDIA_CHECKER_IN_FULL
from mstar.models.cosmos3.guardrail.nvidia import lent
from mstar.models.diffusion.guardrail import Guardrail
from mstar.models.registry import load_model
from test.support.cosmos3 import Checker, checkpoint, deployment, encoded, photo
from test.support.cosmos3_ranks import OneRank, video

CHECKER = "test.support.cosmos3:Checker"
SMALL = {"size": "32x32", "num_inference_steps": 1}
ERRORS = [IndexError("secret"), torch.OutOfMemoryError("secret"), SystemExit("secret")]


def answering(answer):
    def check(*_):
        if isinstance(answer, BaseException):
            raise answer
        return answer

    return check


@pytest.fixture
def guarded(tmp_path):
    """Call it once `Checker` is patched."""
    return lambda: OneRank(deployment(checkpoint(), model_kwargs={"guardrail_checker": CHECKER}), tmp_path)


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        (True, "allowed"),
        (np.True_, "allowed"),
        (False, "blocked"),
        (None, "blocked"),
        ((False, "why"), "failed"),
        *((error, "failed") for error in ERRORS),
    ],
)
def test_only_a_plain_yes_allows_a_prompt(monkeypatch, answer, verdict):
    monkeypatch.setattr(Checker, "check_text_safety", answering(answer))
    assert Guardrail(CHECKER, torch.device("cpu")).check_prompt("fog") == verdict


@pytest.mark.parametrize(
    "answer",
    [
        False,
        True,
        [],
        np.zeros((8, 8, 3), np.uint8),
        *ERRORS,
        *(np.full((1, 8, 8, 3), x) for x in (0.5, np.nan)),
    ],
)
def test_only_frames_are_published(monkeypatch, answer):
    monkeypatch.setattr(Checker, "check_video_safety", answering(answer))
    frames = np.zeros((1, 8, 8, 3), np.uint8)
    assert Guardrail(CHECKER, torch.device("cpu")).check_frames(frames) == ("failed", None)


@pytest.mark.parametrize(("method", "param"), [("check_text_safety", "prompt"), ("check_video_safety", None)])
def test_an_error_refuses_the_request_and_only_the_log_has_its_text(
    guarded, monkeypatch, caplog, method, param
):
    monkeypatch.setattr(Checker, method, answering(IndexError("secret")))
    with pytest.raises(Refused) as caught:
        guarded().run(Request("image", "fog", SMALL))
    assert (caught.value.status, caught.value.code, caught.value.param) == (500, "guardrail_error", param)
    assert "secret" in caplog.text and "secret" not in caught.value.message


def test_an_empty_prompt_is_not_sent_but_the_frames_are(guarded, monkeypatch):
    monkeypatch.setattr(Checker, "check_text_safety", answering(False))
    fields = SMALL | {"num_frames": 5, "guidance_scale": 0, "negative_prompt": ""}
    requests = (video(prompt, files=(encoded(photo()),), **fields) for prompt in ("", " \n"))
    for session in guarded().run(*requests):
        assert ("vae_decoder", "check_prompt") not in session.calls
        assert not session.frames()[0][:, :8, :8].any()


def test_a_checker_leaves_the_device_even_when_it_did_not_fit(monkeypatch):
    moves = []

    def to(_, device):
        moves.append(str(device))
        if len(moves) == 1:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Checker, "to", to, raising=False)
    guardrail = Guardrail(CHECKER, torch.device("meta"))
    assert [guardrail.check_prompt("fog") for _ in range(2)] == ["failed", "allowed"]
    assert moves == ["meta", "cpu"] * 2


def test_the_released_class_is_where_it_was():
    from mstar.models.diffusion.guardrail import Guardrail

    guardrail = Guardrail(CHECKER, torch.device("cpu"))
    assert guardrail.allows("fog") and not guardrail.allows("forbidden")
    assert guardrail.filter(np.zeros((1, 8, 48, 3), np.uint8)) is None


def test_tied_weights_are_lent_once():
    model = torch.nn.Sequential(torch.nn.Embedding(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = original = model[0].weight
    with lent(model, torch.device("meta")):
        assert model[1].weight is model[0].weight and model[0].weight.is_meta
    assert model[1].weight is model[0].weight is original


def plan_of(device="cuda", flags=None, **changes):
    """Each rank's parts and peak, for Nano at TP 2 on 24 GB."""
    config = load_config("cosmos3_nano_tp2")
    config = config.model_validate(config.model_dump() | changes)
    plan = Planner(load_model(config), device).plan(Layout.of(config), lambda _: 24 * 10**9)
    shape = plan.requests.planned_shape(flags or ShapeFlags("1280x720", 189))
    return [each.parts(shape) | {"peak": each.peak(shape)} for each in plan.ranks.values()]


OFF = {"enable_guardrail": False}


def test_nano_at_tp_2_fits_24_gb_with_its_guardrail():
    first, second = plan_of()
    assert footprint.TEXT_WEIGHTS < first.pop("guardrail") < 1.7e9
    assert [first, second] == plan_of(model_kwargs=OFF)
    assert first["peak"] <= 24e9


def test_a_long_prompt_can_make_the_guardrail_the_peak():
    flags = ShapeFlags("256x256", 1, tokens=8192)
    on, off = plan_of(flags=flags)[0], plan_of(flags=flags, model_kwargs=OFF)[0]
    assert on["peak"] > on["weights"] + on["guardrail"] + on["margin"] > off["peak"]


def test_on_cpu_its_weights_stand_and_the_clip_lies_beside_its_work():
    on, off = plan_of("cpu"), plan_of("cpu", model_kwargs=OFF)
    assert on[0]["weights"] - off[0]["weights"] == footprint.TEXT_WEIGHTS + footprint.DETECTOR_WEIGHTS
    assert on[0]["guardrail"] == 1280 * 720 * (3 * 189 + footprint.DETECTOR_PER_PIXEL)
    assert on[1] == off[1]


def test_it_counts_on_the_first_rank_of_the_decoder():
    groups = [
        {"node_names": ["dit"], "ranks": [0]},
        {"node_names": ["vae_decoder"], "ranks": [2, 1], "tp_size": 2},
    ]
    assert ["guardrail" in parts for parts in plan_of(node_groups=groups)] == [False, False, True]


@pytest.mark.parametrize(("checker", "is_counted"), [(CHECKER, False), (NVIDIA_CHECKER_IN_FULL, True)])
def test_only_nvidias_checker_is_counted(checker, is_counted):
    assert ("guardrail" in plan_of(model_kwargs={"guardrail_checker": checker})[0]) == is_counted
