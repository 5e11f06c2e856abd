"""`mstar check`."""

import contextlib
import json

import typer

from mstar.cli import options
from mstar.cli.check_report import report_text


def check(
    context: typer.Context,
    config: options.ConfigArgument = None,
    config_option: options.ConfigOption = None,
    as_json: options.AsJson = False,
    device: options.Device = None,
    group_strategy: options.GroupStrategy = None,
    gpus: options.Gpus = None,
    share_devices: options.ShareDevices = False,
    hosts: options.HostCount = 1,
    host_index: options.HostIndex = None,
    leader: options.LeaderAddress = None,
    leader_port: options.LeaderPort = 29500,
    slurm: options.Slurm = False,
    overrides: options.Overrides = None,
    log_level: options.LogLevel = "warning",
) -> None:
    """Describe the devices, start the groups with no model, verify and time each, and exit."""
    import asyncio

    from mstar.cli.hosts import apply_slurm, find_endpoint
    from mstar.cluster.errors import Fatal
    from mstar.cluster.follower import Follower
    from mstar.cluster.local import LocalHost
    from mstar.conductor.check import GroupCheck

    options.start_logging(log_level)
    source = options.one_config(config, config_option)
    deployment = options.read_config(
        source, overrides, options.builtin_placement_faults, device=device, group_strategy=group_strategy
    )
    hosts, host_index, leader = apply_slurm(context, slurm, hosts, host_index, leader)
    endpoint = find_endpoint(hosts, host_index, leader, leader_port)
    options.choose_devices(gpus)
    with contextlib.closing(
        LocalHost.start(deployment, host_index or 0, hosts, with_model=False, share_devices=share_devices)
    ) as local:
        process = (
            Follower(deployment, local, endpoint)
            if endpoint and host_index
            else GroupCheck(deployment, local, endpoint)
        )

        async def run() -> None:
            process.handle_signals()
            await process.run()

        asyncio.run(run())
    if isinstance(process, GroupCheck):
        report = process.report()
        if as_json or report["device"]:
            print(json.dumps(report) if as_json else report_text(report))
        if not report["ok"]:
            raise process.failure or Fatal("the check was stopped before it had finished")
    elif process.failure:
        raise process.failure
