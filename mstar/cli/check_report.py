"""What `mstar check` prints for people."""

from collections.abc import Iterator
from typing import Any

from mstar.sizes import name_bytes


def report_text(report: dict[str, Any]) -> str:
    lines = [line for host in report["hosts"] for line in _host_lines(host, report["device"])]
    verdict = "ok" if report["ok"] else "FAILED"
    counts = f"world size {report['world_size']}, {len(report['groups'])} groups"
    lines += _group_lines(report["groups"])
    return "\n".join([*lines, f"{verdict}: {counts}, {report['strategy']} on {report['device']}"])


def _host_lines(host: dict[str, Any], device_type: str) -> Iterator[str]:
    is_cuda = device_type == "cuda"
    rows = [
        (name, host[name.lower()] or "unknown")
        for name in ("torch", "driver", "NCCL", "cuDNN")
        if is_cuda or host[name.lower()]
    ]
    for index, device in enumerate(host["devices"]):
        state = name_bytes(device["total_bytes"])
        if device["error"]:
            state = f"FAILED: {device['error']}"
        elif device["free_bytes"] is not None:
            state = f"{name_bytes(device['free_bytes'])} free of {state}"
            state += f", attention kernel: {device['attention']}"
            state += f", for a full-size video: {device['video_attention']}" * bool(device["video_attention"])
        rows.append(
            ("cpu" if device_type == "cpu" else f"{device_type}:{index}", f"{device['name']}, {state}")
        )
    rows += [("slow", advice) for advice in {device["advice"] for device in host["devices"]} if advice]
    yield f"host {host['host']} ({host['name']})"
    yield from (f"  {name:<8}{value}" for name, value in rows)
    yield ""


def _group_lines(groups: list[dict[str, Any]]) -> list[str]:
    rows = [("group", "result", "transport", "creation", "latency", "bandwidth")]
    for group in groups:
        figures = ("", "", "", "")
        if "latency_s" in group:
            figures = (
                group["transport"],
                f"{1e3 * group['creation_s']:.1f} ms",
                f"{1e6 * group['latency_s']:.0f} us",
                f"{group['bandwidth_bytes_per_s'] / 1e9:.2f} GB/s",
            )
        rows.append((str(tuple(group["ranks"])), "ok" if group["ok"] else "FAILED", *figures))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if groups else []
