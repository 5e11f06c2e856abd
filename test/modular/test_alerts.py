"""The alert rules and the dashboard's queries, under Prometheus's own promtool."""

import json
import os
import shutil
import subprocess

import pytest
from ruamel.yaml import YAML

from mstar.server.recorder import LISTING_ROUTE
from test.support.server import ROOT

pytestmark = pytest.mark.skipif(
    not shutil.which("promtool") and not os.environ.get("CI"), reason="needs promtool"
)

FOLDER = ROOT / "docker/monitoring"
CHAT = 'mstar_http_requests_total{route="/v1/chat/completions", status="%d"}'
PROBE = 'mstar_http_requests_total{route="/health", status="%d"}'
POLL = 'mstar_http_requests_total{route="/v1/videos/{video_id}", status="200"}'
REPLIES = 'mstar_http_requests_total{route="%s", status="%d"}'
WORK = 'mstar_request_seconds_count{modality="video", status="%d"}'
PAUSED = 'mstar_claims_paused{reason="%s"}'
DOMAIN = 'mstar_domain_state{domain="1", state="%s"}'
# A sample a minute, and the alerts that fire after half an hour.
CASES = {
    "a sound server with a short recovery": (
        {
            'up{job="mstar"}': "1x30",
            CHAT % 200: "0+100x30",
            CHAT % 503: "0+1x30",
            CHAT % 400: "0+50x30",
            PROBE % 503: "0+60x30",
            'mstar_state{state="recovering"}': "0x27 1 1 1",
            "mstar_restarts_total": "0x27 1 1 1",
            'mstar_replica_slowdown{node="dit", replica="1"}': "1.2x30",
            "mstar_kv_cache_usage_ratio": "0.5x29 1",
            DOMAIN % "spent": "1x9 0x20",
            DOMAIN % "serving": "0x9 1x20",
        },
        [],
    ),
    "no answer": ({'up{job="mstar"}': "0x30", 'up{job="other"}': "0x30"}, ["MstarDown"]),
    "a recovery that ends in failure": (
        {'mstar_state{state="recovering"}': "0x19 1x8 0 0", 'mstar_state{state="failed"}': "0x28 1 1"},
        ["MstarNotServing"],
    ),
    "errors among many polls and probes": (
        {CHAT % 200: "0+8x30", CHAT % 500: "0+1x30", POLL: "0+600x30", PROBE % 200: "0+600x30"},
        ["MstarRequestsFailing"],
    ),
    "jobs that fail": ({WORK % 200: "0+1x30", WORK % 500: "0+1x30"}, ["MstarWorkFailing"]),
    "a full queue": ({CHAT % 200: "0+1x30", CHAT % 429: "0+5x30"}, ["MstarSheddingLoad"]),
    "refused jobs beside an open page": (
        {REPLIES % ("/v1/videos", 429): "0+2x30", REPLIES % (LISTING_ROUTE, 200): "0+40x30"}
        | {REPLIES % ("/v1/models", 200): "0+60x30"},
        ["MstarSheddingLoad"],
    ),
    "no database": (
        {"mstar_job_store_up": "1x20 0x9", PAUSED % "database_away": "0x20 1x9"},
        ["MstarJobStoreAway"],
    ),
    "jobs for other weights": ({"mstar_jobs_unservable": "4x30"}, ["MstarJobsStranded"]),
    "a full job store": ({PAUSED % "store_full": "0x20 1x9"}, ["MstarClaimsPaused"]),
    "a spent domain that is being tried again": (
        {DOMAIN % "spent": "1x25 0x4", DOMAIN % "serving": "0x30", 'mstar_state{state="degraded"}': "1x30"},
        ["MstarDegraded", "MstarDomainSpent"],
    ),
    "a device that fails under load": ({"mstar_restarts_total": "0+0.5x30"}, ["MstarRestartingOften"]),
    "a throttled device": ({'mstar_replica_slowdown{node="dit", replica="1"}': "2x30"}, ["MstarSlowReplica"]),
    "a full KV cache": ({"mstar_kv_cache_usage_ratio": "0.97x30"}, ["MstarKvCacheFull"]),
}


def promtool(command, content, folder):
    (file := folder / "given.yaml").write_text(json.dumps(content))
    done = subprocess.run(["promtool", command, "rules", file], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_for_its_cause_and_for_no_other(tmp_path):
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [{"series": each, "values": values} for each, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "30m",
                    "exp_samples": [{"labels": f'{{alertname="{each}"}}', "value": 1} for each in firing],
                }
            ],
        }
        for name, (series, firing) in CASES.items()
    ]
    promtool("test", {"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests}, tmp_path)
    (group,) = YAML(typ="safe").load(FOLDER / "alerts.yaml")["groups"]
    alerts = {rule["alert"] for rule in group["rules"]}
    assert alerts == {each for _, firing in CASES.values() for each in firing}
    assert all(each in (ROOT / "docs/operate.md").read_text() for each in alerts)


def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((FOLDER / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"query_{at}", "expr": each.replace("$__rate_interval", "5m").replace("$__range", "3h")}
        for at, each in enumerate(queries)
    ]
    promtool("check", {"groups": [{"name": "dashboard", "rules": rules}]}, tmp_path)
