"""`mstar serve`."""

import contextlib
import errno
import gc
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mstar.addresses import Address, resolve, with_port
from mstar.cli import http_flags, options
from mstar.cli.background_stderr import background_stderr
from mstar.cli.by_name import TOP_FILES
from mstar.cli.explain import explain
from mstar.cluster.errors import Fatal
from mstar.config import ConfigError, DeploymentConfig, bundled_configs
from mstar.config.files import expand_home, find_file, read_file
from mstar.mesh import Layout, Placement, name_ranks, resolve_strategy
from mstar.mesh.single_points import single_points_of_failure
from mstar.models import Model
from mstar.models.registry import MODELS, load_model, model_class, placement_faults
from mstar.server.settings import KEEP_ALIVE_S, HttpSettings

if TYPE_CHECKING:
    from mstar.cluster.channel import ControlEndpoint
    from mstar.cluster.local import LocalHost
    from mstar.conductor.config_watcher import ConfigWatcher

log = logging.getLogger("mstar")

DEFAULT_CONFIG = "cosmos3_demo"
CONFIG_OF_MODEL = {
    "cosmos3": "cosmos3_nano",
    "cosmos3_super": "cosmos3_super_tp2",
    "llama": "smollm2_tp2",
    "wan": "wan21_t2v_1_3b",
}

Unused = Annotated[str | None, typer.Option(hidden=True)]


def serve(
    context: typer.Context,
    config: options.SourceArgument = None,
    config_option: options.ConfigOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    checkpoint: Annotated[str | None, typer.Option(help="A folder, or a hub id with any @revision.")] = None,
    device: options.Device = None,
    gpus: options.Gpus = None,
    share_devices: options.ShareDevices = False,
    api_key: http_flags.ApiKey = None,
    no_auth: http_flags.NoAuth = False,
    allowed_hosts: http_flags.AllowedHosts = None,
    served_model_name: http_flags.ServedModelName = None,
    root_path: http_flags.RootPath = "",
    allowed_origins: http_flags.AllowedOrigins = None,
    keep_alive: http_flags.KeepAlive = KEEP_ALIVE_S,
    timeout: Annotated[float | None, typer.Option(help="Seconds after which a request gets a 504.")] = None,
    cache_dir: Annotated[Path | None, typer.Option(help="Where checkpoints are downloaded or built.")] = None,
    hosts: options.HostCount = 1,
    host_index: options.HostIndex = None,
    leader: options.LeaderAddress = None,
    leader_port: options.LeaderPort = 29500,
    slurm: options.Slurm = False,
    watch_config: Annotated[
        bool, typer.Option("--watch-config", help="Apply edits of the deployment file while serving.")
    ] = False,
    overrides: options.Overrides = None,
    log_level: options.LogLevel = "info",
    log_format: options.LogFormat = "text",
    tensor_comm_protocol: Unused = None,
    tcp_transfer_device: Unused = None,
    socket_path_prefix: Unused = None,
    upload_dir: Unused = None,
    log_stats: Annotated[bool, typer.Option("--log-stats", hidden=True)] = False,
    log_stats_file: Unused = None,
    mooncake_port: Unused = None,
    enable_nvtx: Annotated[bool, typer.Option("--enable-nvtx", hidden=True)] = False,
    rust_frontend: Annotated[bool, typer.Option("--rust-frontend", hidden=True)] = False,
) -> None:
    """Serve a deployment or a checkpoint. With no SOURCE, a demonstration model on four CPU processes."""
    from mstar.cli.hosts import apply_slurm, find_endpoint, launcher_advice
    from mstar.cluster.local import LocalHost

    for number in (signal.SIGINT, signal.SIGTERM):  # until there is something to drain
        signal.signal(number, lambda *_: sys.exit(0))
    options.start_logging(log_level, log_format)
    unused = {
        "--tensor-comm-protocol": tensor_comm_protocol,
        "--tcp-transfer-device": tcp_transfer_device,
        "--socket-path-prefix": socket_path_prefix,
        "--upload-dir": upload_dir,
        "--log-stats": log_stats or None,
        "--log-stats-file": log_stats_file,
        "--mooncake-port": mooncake_port,
        "--enable-nvtx": enable_nvtx or None,
        "--rust-frontend": rust_frontend or None,
    }
    if given := [flag for flag, value in unused.items() if value is not None]:
        log.warning("these M* flags have no effect here: %s", ", ".join(given))
    hosts, host_index, leader = apply_slurm(context, slurm, hosts, host_index, leader)
    if advice := launcher_advice():  # no error, since each copy may have a port and devices of its own
        log.warning("%s", advice)
    api_key, address = http_flags.read_api_key(api_key), _resolve(host, port)
    is_open = not api_key and not ipaddress.ip_address(address.sockaddr[0]).is_loopback
    # A follower serves only probes. In a Slurm step it would wait for a leader that has the same flags.
    if is_open and (slurm or not host_index):
        _require_consent(host, no_auth)
    if api_key and allowed_hosts:
        log.warning("--allowed-hosts has no effect: a server with an API key answers to any name")
    settings = HttpSettings(
        api_key,
        http_flags.read_root_path(root_path),
        http_flags.read_origins(allowed_origins),
        keep_alive,
        http_flags.read_model_names(served_model_name),
        http_flags.read_hosts(allowed_hosts) or (("*",) if is_open else ()),
    )
    if timeout is not None and not 0 < timeout < float("inf"):
        raise ConfigError(f"--timeout: {timeout} is not a positive number of seconds")
    if cache_dir:
        cache_dir = expand_home(cache_dir, "--cache-dir").absolute()
        os.environ["HF_HUB_CACHE"] = os.environ["MSTAR_CACHE_DIR"] = str(cache_dir)
    options.choose_devices(gpus)
    endpoint = find_endpoint(hosts, host_index, leader, leader_port)

    if config == "diffusers" and checkpoint and not config_option:
        config, checkpoint, overrides = checkpoint, None, ["model=diffusers", *(overrides or ())]
    name, named_model = _choose_config(config, config_option)
    source = options.deployment_of(name, overrides, hosts, device=device, checkpoint=checkpoint)

    def load() -> Model[Any]:
        deployment = options.read_config(
            source, overrides, _serving_faults, model=named_model, device=device, checkpoint=checkpoint
        )
        placement = Placement.of(deployment, hosts)
        _refuse_deadlock(deployment, placement)
        model = load_model(deployment)
        weak_spots = single_points_of_failure(placement, model.needed_nodes())
        for notice in [*model.notices(), *_graph_walk_notices(deployment), *weak_spots]:
            log.warning("%s", notice)
        return model

    watcher = _watch(source, load) if watch_config else None
    model = load()

    # The port first, then the template's imports, and ours while those run.
    with (
        _listen(host, address) as listener,
        contextlib.closing(
            LocalHost.start(
                model.config, host_index or 0, hosts, share_devices=share_devices, ignore_sigterm=slurm
            )
        ) as local,
    ):
        _run(model, watcher, local, endpoint, listener, settings, timeout)


def _run(
    model: Model[Any],
    watcher: "ConfigWatcher | None",
    local: "LocalHost",
    endpoint: "ControlEndpoint | None",
    listener: socket.socket,
    settings: HttpSettings,
    timeout_s: float | None,
) -> None:
    gc.disable()  # imports leave little garbage, and looking for it delays the first probe
    import asyncio

    from mstar.cli.progress import log_when_healthy, show_startup
    from mstar.cluster.follower import Follower
    from mstar.conductor.conductor import Conductor
    from mstar.server.run import serve_follower, serve_leader
    from mstar.tracing import Tracer, tracer_from_environment

    gc.freeze()
    gc.enable()
    url = f"http://{with_port(*listener.getsockname()[:2])}"
    log.info("starting %s on %s; listening at %s", model.config.model, name_ranks(local.ranks), url)

    async def run(tracer: Tracer) -> Fatal | None:
        if endpoint and local.index:
            follower = Follower(model.config, local, endpoint)
            follower.handle_signals()
            await serve_follower(follower, listener, settings)
            return follower.failure
        conductor = Conductor(model.config, model, local, endpoint, timeout_s, watcher, tracer)
        conductor.handle_signals()
        conductor.keep_running(show_startup(conductor), "the start-up display")
        conductor.keep_running(log_when_healthy(conductor, url), "the log of health")
        await serve_leader(conductor, listener, settings)
        return conductor.failure

    with background_stderr(), tracer_from_environment() as tracer:
        failure = asyncio.run(run(tracer))
    if failure:
        raise failure


def _choose_config(argument: str | None, option: str | None) -> tuple[str, str | None]:
    """The file, and the model where M*'s `serve MODEL --config FILE` names one."""
    path = Path(argument or "")
    is_model = argument in MODELS and not any(
        each.is_file() for each in (path, *(path / x for x in TOP_FILES))
    )
    if is_model and option:
        return option, argument
    if is_model and argument not in bundled_configs():
        if argument not in CONFIG_OF_MODEL:
            raise ConfigError(f"{argument}: that model has no usual checkpoint; name one with --checkpoint")
        return CONFIG_OF_MODEL[argument], None
    return options.one_config(argument or (None if option else DEFAULT_CONFIG), option), None


def _watch(source: str | dict[str, Any], load: Callable[[], Model[Any]]) -> "ConfigWatcher":
    from mstar.conductor.config_watcher import ConfigWatcher

    if not isinstance(source, str):
        raise ConfigError(
            "--watch-config: there is no file to watch; save the deployment above, and serve that"
        )
    path = find_file(source).absolute()  # not resolved, since Kubernetes swaps a link
    if not path.is_file():
        raise ConfigError(f"--watch-config: {source} is not a regular file, so it cannot be read again")
    return ConfigWatcher(path, read_file(path), load)


def _serving_faults(config: DeploymentConfig) -> list[str]:
    try:
        faults = placement_faults(config, model_class(config.model))
    except ConfigError as error:
        return [str(error)]
    layout = Layout.of(config)
    for node in layout.nodes:
        ranks = [rank for instance in layout.replicas(node) for rank in instance.ranks]
        if shared := {rank for rank in ranks if ranks.count(rank) > 1}:
            faults.append(
                f"node_groups: graph_walks gives {node} two meshes on {name_ranks(shared)}. `serve` cannot "
                "honour that split, since a request runs a node on one mesh: keep one of the entries."
            )
    return faults


def _refuse_deadlock(config: DeploymentConfig, placement: Placement) -> None:
    """Which torch and which device the ranks will find is not known yet, so all are checked."""
    for device_type in ("cpu", "cuda", "xpu") if config.device == "auto" else (config.device,):
        if (config.device, device_type, config.group_strategy) == ("auto", "xpu", "two_pass"):
            continue  # a host that finds an XPU refuses this itself
        strategy = resolve_strategy(config.group_strategy, device_type)
        explanation = explain(placement, strategy, device_type, "planned", None)
        if not explanation.starts:
            raise ConfigError(
                f"node_groups: the groups would not start on {device_type}.\n{explanation.verdict()}"
            )


def _graph_walk_notices(config: DeploymentConfig) -> list[str]:
    layout = Layout.of(config)
    return [
        f"`serve` cannot honour the split of {node} by graph_walks: each entry runs as a whole replica"
        for node in layout.nodes
        if len({instance.graph_walks for instance in layout.replicas(node)}) > 1
    ]


def _require_consent(host: str, no_auth: bool) -> None:
    if not no_auth:
        raise ConfigError(
            f"anyone who reaches {host} could use this server and read its prompts and videos. Give it a key "
            "with --api-key or MSTAR_API_KEY, keep it to this machine with --host 127.0.0.1, "
            "or pass --no-auth if the network is yours alone"
        )
    log.warning("--no-auth: anyone who reaches %s can use this server and read its prompts and videos", host)


def _resolve(host: str, port: int) -> Address:
    try:
        return resolve(host.strip("[]"), port)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--host: cannot listen on {host!r}: {error}") from None


def _listen(host: str, address: Address) -> socket.socket:
    from mstar.cli.hosts import launcher_advice

    family, protocol, sockaddr = address
    try:
        both = sockaddr[0] == "::" and socket.has_dualstack_ipv6()
        bound = socket.create_server(sockaddr, family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            cure = launcher_advice() or "choose another"
            raise Fatal(f"--port: {sockaddr[1]} is taken or not allowed on {host}; {cure}") from None
        raise ConfigError(f"--host: cannot listen on {host!r}: {error}") from None
    # asyncio turns Nagle's algorithm off only on sockets that name their protocol.
    return socket.socket(family, socket.SOCK_STREAM, protocol, bound.detach())
