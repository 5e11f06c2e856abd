"""The status page and `/docs`, in a real browser."""

import json
import os
import re
import shutil
import signal

import jsonschema
import pytest
from playwright.sync_api import expect, sync_playwright

from test.support import clips, job_model, pipelines
from test.support.cosmos3 import encoded, photo
from test.support.probe import RANKS, ask, deployment, held
from test.support.programs import nginx
from test.support.server import Server

MARKUP = "<img src=x onerror=\"document.title='taken'\">"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SITES = "--host-resolver-rules=MAP *.test 127.0.0.1"
TIME = r"\d+:\d\d:\d\d"
LARGEST_SEED = 2**63 - 1


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*QUIET, SITES])


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1100, "height": 900}, locale="en-GB") as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
        assert errors == []


@pytest.fixture(scope="module")
def cosmos(browser, tmp_path_factory):
    with Server("cosmos3_tiny_tp2_sp2", tmp_path_factory.mktemp("cosmos")) as server:
        yield server


def generate(page, modality, prompt="a red fox in the snow", **fields):
    page.select_option("#modality", modality)
    page.fill("#prompt", prompt)
    for name, value in fields.items():
        page.fill("#extra" if name == "extra" else f"[name={name}]", str(value))
    page.click("#go")


def answer_status(page, reply):
    """From now on `/status` gives the page what the dict `reply` holds at the time."""
    page.route("**/status", lambda route: route.fulfill(**reply))


def test_the_page_follows_a_server_behind_a_key_and_a_prefix_from_its_start_to_its_end(page, tmp_path):
    loaded, dead = tmp_path / "loaded", tmp_path / "dead"
    misdeeds = {
        "on_load": {"do": "wait", "rank": 2, "until": str(loaded)},
        "on_warm_up": {"do": "raise", "rank": 1, "only_if": str(dead)},
    }
    core = {"node_names": ["core"], "ranks": RANKS, "tp_size": 2, "sp_size": 2, "min_sp_size": 1}
    config = deployment(node_groups=[core], model_kwargs=misdeeds, max_restarts=1)
    with Server(config, tmp_path, "--root-path", "/llm", api_key="clé", healthy=False) as server:
        fetched, home = [], server.url.removesuffix("/llm") + "/llm"
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(home)
        expect(page.locator("#state")).to_have_text("starting")
        expect(page.locator("#details")).to_be_hidden()
        page.fill("#key", "wrong")
        page.click("text=Unlock")
        expect(page.get_by_role("alert")).to_contain_text("That key was refused.")
        page.fill("#key", "clé")
        page.click("text=Unlock")
        expect(page.locator(".rank.loading")).to_have_count(4)
        page.reload()  # which asks for no key
        expect(page.locator(".rank.loading")).to_have_count(4)

        loaded.touch()
        expect(page.locator(".rank.ready")).to_have_count(4)
        expect(page.locator(".track")).to_have_count(4)
        assert ask(server, misdeed={"do": "raise", "rank": 1, "message": MARKUP}).status_code == 500
        expect(page.locator(".cause")).to_have_text(f"rank 1 raised RuntimeError in core.add: {MARKUP}")
        server.wait_healthy(1)

        page.click("text=More fields")
        misdeed, _, release = held(tmp_path, "text", at=2)
        generate(page, "text", MARKUP, extra=json.dumps({"steps": 3, "emit_each": True, "misdeed": misdeed}))
        expect(page.locator("#answer pre")).to_have_text("01")
        release.touch()
        expect(page.locator("#answer pre")).to_contain_text("<img src=x")

        endless = json.dumps({"steps": 10_000, "step_seconds": 0.05})
        generate(page, "text", extra=endless)
        server.wait_for(lambda: server.status()["requests"]["running"], "the text to start")
        page.click("#stop")
        expect(page.locator("#progress-text")).to_contain_text("Stopped")
        server.wait_for(lambda: not server.status()["requests"]["running"], "the text to be cancelled")

        misdeed, _, release = held(tmp_path, "video", at=2)
        generate(page, "video", MARKUP, extra=json.dumps({"steps": 4, "misdeed": misdeed}))
        expect(page.locator("#progress-text")).to_contain_text("50%")
        expect(page.locator(".job")).to_contain_text(MARKUP)
        page.click("#stop")
        expect(page.locator("#progress-text")).to_contain_text("Stopped")
        assert server.http.get("/v1/videos").json()["data"] == []
        release.touch()
        assert page.locator("img").count() == 0

        dead.touch()
        server.rank(1).kill()
        expect(page.locator(".shape")).to_have_text("TP 2 × SP 1shrunk from SP 2, without ranks 0, 1")  # noqa: RUF001
        expect(page.locator(".instance .rank.ready")).to_have_count(2)

        page.click("#prompt")
        generation = server.health()["generation"]
        server.rank(3).kill()
        expect(page.locator(".cause").first).to_contain_text("rank 3 was killed by SIGKILL")
        server.wait_for(lambda: server.health()["generation"] > generation, "a restart")
        server.wait_for_health("degraded")
        server.rank(3).kill()
        assert server.wait_exit() == 1
    expect(page.locator("#state")).to_have_text("unreachable")
    expect(page.locator("#stale")).to_contain_text(re.compile(f"At {TIME} its state was"))
    expect(page.locator(".cause").first).to_contain_text("rank 3 was killed by SIGKILL")
    expect(page.locator("#prompt")).to_be_focused()
    assert all(url.startswith(home) for url in fetched)


def test_it_shows_every_image_with_its_seed_and_plays_videos(page, cosmos):
    os.kill(cosmos.pids()[2], signal.SIGKILL)
    cosmos.wait_healthy(1)
    page.goto(cosmos.url)
    expect(page.locator(".cause")).to_have_text("rank 2 was killed by SIGKILL while idle")
    seeds = [re.compile(f"^seed {seed} ") for seed in (LARGEST_SEED - 2, LARGEST_SEED - 1)]
    generate(page, "video", size="64x48", num_inference_steps=2, n=2, seed=LARGEST_SEED - 2)
    expect(page.locator("#answer figcaption")).to_have_text(seeds)
    expect(page.locator("#answer video").last).to_have_js_property("videoWidth", 64)
    expect(page.locator("#answer video").last).not_to_have_js_property("currentTime", 0)
    generate(page, "image")
    expect(page.locator("#answer img")).to_have_count(2)
    expect(page.locator("#answer figcaption")).to_have_text(seeds)
    expect(page.locator("#answer img").last).to_have_js_property("naturalWidth", 64)
    page.get_by_role("button", name="Play").first.click()
    expect(page.locator("#played video")).to_have_js_property("videoWidth", 64)

    generate(page, "image", size="65x48")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("16.*HTTP 400"))
    expect(page.locator("[name=size]")).to_have_attribute("aria-invalid", "true")
    expect(page.locator("#answer")).to_be_empty()


def test_a_lost_poll_takes_nothing_away_and_a_result_outlasts_its_server(page, cosmos):
    status = cosmos.status()
    reply = {"json": status}
    answer_status(page, reply)
    page.goto(cosmos.url)
    generate(page, "image", size="32x32", num_inference_steps=1)
    expect(page.locator("#answer img")).to_be_visible()
    rank = page.get_by_role("button", name="rank 2,")
    rank.press("Enter")
    reply["status"] = 502
    expect(page.locator("#stale")).to_contain_text(re.compile(f"as of {TIME}"))
    reply.update(status=200, json=status | {"requests": {"running": 0, "queued": 77}})
    expect(page.locator("#summary")).to_contain_text("77")
    expect(page.locator("#stale")).to_be_empty()
    expect(rank).to_be_focused()
    expect(page.locator(".rank-details")).to_contain_text(f"pid{status['ranks'][2]['pid']}")
    expect(page.locator("#answer img")).to_be_visible()

    counting = status["domains"][0] | {"reason": "its next try is in 9 s"}
    reply["json"] = status | {"domains": [counting]}
    expect(page.get_by_text("next try")).to_be_visible()
    reply["status"] = 502
    expect(page.get_by_text("next try")).to_be_hidden()

    page.route("**/v1/schema", lambda route: route.fulfill(json={"text": {"fields": {}, "defaults": {}}}))
    later = {"started_at": status["started_at"] + 9, "model": "other", "job_modality": None}
    reply.update(status=200, json=status | later)
    expect(page.locator("#modality option")).to_have_text(["text"])
    expect(page.locator("#answer img")).to_be_visible()
    expect(page.locator("#jobs-card")).to_be_hidden()
    reply["status"] = 401
    expect(page.locator("#lock")).to_be_visible()
    assert not re.search("other|generation", page.inner_text("body"))


def test_fields_show_their_defaults_and_a_result_can_be_made_again(page, cosmos):
    page.goto(cosmos.url)
    expect(page.locator("[name=size]")).to_have_attribute("placeholder", "128x96")
    expect(page.locator("[name=guidance_scale]")).to_have_attribute("placeholder", "6")
    prompt = "a long story, " * 90 + "and its end"
    generate(page, "image", prompt, size="48 x 32", num_inference_steps=40, guidance_scale=2.5)
    expect(page.locator("#progress-text")).to_contain_text(re.compile(r"\d+%|queued"))
    page.click("#answer summary")
    expect(page.locator("#answer .whole")).to_have_text(prompt)
    expect(page.locator("#answer .facts")).to_contain_text(re.compile("guidance scale2.5.*checkpoint"))
    page.click("#clear")
    page.fill("#prompt", "")
    page.click("text=Use these settings")
    page.click("#go")
    expect(page.locator("#progress-text")).to_contain_text("Done")
    again, first = cosmos.http.get("/v1/videos?limit=2").json()["data"]
    assert again["settings"] == first["settings"] and again["settings"]["prompt"] == prompt
    assert len({cosmos.http.get(f"/v1/videos/{job['id']}/content").content for job in (again, first)}) == 1

    page.click("text=More fields")
    generate(page, "image", extra='{"n": 0}')
    expect(page.get_by_role("alert")).to_contain_text("Count must be a whole number from 1")


def test_a_clip_goes_on_from_its_end_with_sound_and_a_photo_needs_no_prompt(page, cosmos):
    page.goto(cosmos.url)
    page.click("text=More fields")
    clip = {"name": "walk.mp4", "mimeType": "video/mp4", "buffer": clips.encode(clips.moving(9))}
    page.set_input_files("[name=video]", clip)
    page.get_by_label("Condition video keep").select_option("last")
    page.get_by_label("Generate sound").select_option("true")
    page.click("text=More fields")
    expect(page.get_by_text("Video: walk.mp4")).to_be_visible()
    generate(page, "video", size="32x32", num_inference_steps=1)
    expect(page.locator("#answer figcaption")).to_contain_text("with sound")
    expect(page.locator("#answer video")).to_have_js_property("muted", False)
    assert cosmos.http.get("/v1/videos").json()["data"][0]["settings"]["condition_video_keep"] == "last"

    page.click("text=Remove")
    expect(page.locator("#uploads")).to_be_hidden()
    page.click("#clear")
    page.set_input_files(
        "[name=image]", {"name": "a.png", "mimeType": "image/png", "buffer": encoded(photo())}
    )
    generate(page, "video", "", size="48x32", num_inference_steps=1)
    expect(page.locator("#answer video")).to_have_js_property("videoWidth", 48)


def test_a_reload_keeps_the_whole_count_and_stop_and_any_job_can_be_reached(page, tmp_path):
    with Server(job_model.deployment(tmp_path), tmp_path) as server:
        page.goto(server.url)
        page.click("text=More fields")
        generate(
            page, "video", "mine", extra=json.dumps({"n": 3, "stop_at": 1, "until": str(tmp_path / "never")})
        )
        expect(page.locator("#progress-text")).to_contain_text("1 of 3")
        for _ in range(8):
            job_model.create(server)
        page.reload()
        expect(page.locator("#progress-text")).to_contain_text("1 of 3")
        expect(page.locator(".job .prompt")).to_have_text(["mine"] * 3 + ["x"] * 6)
        page.click("#stop")
        expect(page.locator("#progress-text")).to_contain_text("Stopped")
        page.click("text=Show older")
        expect(page.locator(".job .prompt")).to_have_text(["x"] * 8)
        for target in page.locator(".job button").first, page.get_by_role("link", name="API"):
            assert target.bounding_box()["height"] >= 44


@pytest.mark.parametrize(("tp", "cfg"), [(4, 2), (8, 1)])
def test_wide_replicas_are_told_apart_and_fit_a_phone(page, cosmos, tp, cfg):
    status = cosmos.status()
    halves = [list(range(8)), list(range(8, 16))]
    shape = {"nodes": ["dit"], "tp_size": tp, "sp_size": 1, "cfg_size": cfg}
    fault = {"generation": 0, "reason": "x" * 200, "stack": "y" * 200}
    status |= {
        "ranks": [status["ranks"][0] | {"rank": n, "domain": n // 8, "at_fault": n == 15} for n in range(16)],
        "domains": [status["domains"][0] | {"domain": n, "ranks": halves[n]} for n in (0, 1)],
        "instances": [shape | {"domain": n, "ranks": halves[n], "slowdown": (1.2, 2.5)[n]} for n in (0, 1)],
        "recent_faults": [fault | {"time": time} for time in (3, 2, 1)],
    }
    answer_status(page, {"json": status})
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(cosmos.url)
    expect(page.locator(".domain h4")).to_have_text(["dit replica 0", "dit replica 1"])
    expect(page.locator(".shape .tag")).to_have_text(re.compile("2.5. slower"))
    assert page.locator(".mesh").count() == 2 * cfg
    assert page.locator(".cause").count() == 3
    box = page.locator(".rank.fault").bounding_box()
    assert box["width"] >= 24
    assert box["x"] + box["width"] < 360
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_another_site_can_neither_submit_nor_embed_and_the_page_works_behind_nginx(page, cosmos, tmp_path):
    def jobs():
        return [job["id"] for job in cosmos.http.get("/v1/videos").json()["data"]]

    port, small = cosmos.http.base_url.port, {"size": "32x32", "num_inference_steps": 1}
    with nginx(tmp_path, [port, port]) as front:
        page.goto(front)
        generate(page, "video", **small)
        expect(page.locator("#answer video")).to_have_js_property("videoWidth", 32)
        assert page.goto(front.replace("127.0.0.1", "other.test")).status == 403
    before = jobs()
    video = f"{cosmos.url}/v1/videos/{before[0]}/content"
    embed = """src => new Promise(done => Object.assign(document.createElement("video"),
        {onloadedmetadata: () => done(true), onerror: () => done(false), src}))"""
    page.goto(f"{cosmos.url}/health")  # a document with no policy of its own
    assert page.evaluate(embed, video)
    page.goto(f"http://other.test:{port}/health")
    assert not page.evaluate(embed, video)
    with page.expect_response("**/v1/videos") as sent:
        post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).catch(() => {})"
        page.evaluate(post, [f"{cosmos.url}/v1/videos", json.dumps({"prompt": "a fox", **small})])
    assert (sent.value.status, jobs()) == (403, before)


def test_docs_load_nothing_from_elsewhere_and_send_an_example(page, cosmos):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(f"{cosmos.url}/docs")
    route = page.locator(".opblock", has_text="Generate Images")
    route.locator(".opblock-summary-control").click()
    with page.expect_response("**/v1/images/generations") as sent:
        route.get_by_role("button", name="Execute").click()
    assert sent.value.json()["data"][0]["size"] == "256x256"
    assert all(url.startswith(cosmos.url) for url in fetched)


def test_the_schema_has_the_models_own_fields_and_fits_the_real_replies(cosmos):
    schema = cosmos.http.get("/openapi.json").json()
    small = {"size": "32x32", "num_inference_steps": 1}
    job = cosmos.http.post("/v1/videos", json={"prompt": "a fox", **small}).json()["id"]
    compared = 0
    for path, operations in schema["paths"].items():
        for method, operation in operations.items():
            assert "422" not in operation["responses"]
            if reply := operation["responses"]["200"]["content"].get("application/json", {}).get("schema"):
                body = None
                if method == "post":
                    content = operation["requestBody"]["content"]["application/json"]
                    assert {"recipe", "guidance_scale"} <= content["schema"]["properties"].keys()
                    assert content["schema"]["properties"]["guidance_scale"]["maximum"] == 100
                    jsonschema.validate(body := content["example"] | small, content["schema"])
                real = cosmos.http.request(method, path.format(name="cosmos3_tiny", video_id=job), json=body)
                jsonschema.validate(real.json(), reply | {"components": schema["components"]})
                compared += 1
    assert compared == 9


def test_a_stock_pipeline_with_no_prompt_makes_its_image_as_a_job(page, tmp_path):
    with Server(pipelines.checkpoint("ddpm"), tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("#modality option")).to_have_text(["image"])
        expect(page.locator("#prompt")).to_be_hidden()
        page.click("#go")
        expect(page.locator("#answer img")).to_have_js_property("naturalWidth", 8)
        expect(page.locator("#answer .notice")).to_contain_text("limits.max_steps")
        expect(page.locator("#jobs .tag")).to_have_text("completed")
