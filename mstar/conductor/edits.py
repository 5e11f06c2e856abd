"""Applying edits of the config, so that a rejected one has no effect and an applied one fails no request.

Only a new mesh can still fail once an edit has been checked. So the mesh comes first, by itself, after the
accepted work that it could not serve. The rest of the edit takes effect when that mesh serves.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from mstar.checkpoint.manifest import check_small_files, check_weight_files
from mstar.cluster.cluster import Cluster
from mstar.conductor.config_watcher import ConfigWatcher
from mstar.conductor.open_model import OpenModel
from mstar.config import ConfigError, DeploymentConfig
from mstar.config.live import check_live_edit
from mstar.mesh import Layout
from mstar.models import Model
from mstar.scheduler.queue import RequestQueue
from mstar.scheduler.ticket import Ticket
from mstar.supervisor.supervisor import Supervisor
from mstar.threads import on_daemon_thread

log = logging.getLogger("mstar.config")

MESH_FIELDS = ("node_groups", "startup_timeout_s")


class Editor:
    def __init__(
        self,
        watcher: ConfigWatcher,
        first: OpenModel,
        use: Callable[[OpenModel], None],
        cluster: Cluster,
        supervisor: Supervisor,
        queue: RequestQueue,
    ) -> None:
        """`use` makes a model the one that accepts requests."""
        self._watcher, self._use = watcher, use
        self._cluster, self._supervisor, self._queue = cluster, supervisor, queue
        self.good = first  # the latest whose mesh has served
        self._on_trial: OpenModel | None = None
        self._failure: str | None = None  # of the last trial

    async def run(self) -> None:
        applying: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            async for _ in self._watcher.edits():
                try:
                    stages = await on_daemon_thread(lambda: self._open_stages(self._watcher.load()))
                    for stage in stages:
                        stage.model.inherit(self.good.model)
                except Exception as error:  # a model's own code runs here, and no edit may end the server
                    self._watcher.record_outcome(
                        str(error) if isinstance(error, ConfigError) else repr(error)
                    )
                    continue
                if applying:
                    applying.cancel()
                applying = tasks.create_task(self._apply(stages))

    def settle(self, failure: str | None) -> None:
        """The mesh on trial serves, or the supervisor has gone back to the last good one."""
        if self._on_trial and not failure:
            self.good = self._on_trial
        self._on_trial, self._failure = None, failure and f"its mesh failed to start: {failure}"
        self._cluster.clock.notify()

    def _open_stages(self, model: Model[Any]) -> list[OpenModel]:
        good, edited = self.good.model.config, model.config
        check_live_edit(good, edited)
        self._cluster.check_room_for(edited.world_size)
        check_small_files((host := self._cluster.present[0]).manifest)
        if edited.node_groups != good.node_groups and not host.kept_capacity:
            check_weight_files(host.manifest)  # or not even the old mesh could start again
        mesh_only = good.model_copy(update={name: getattr(edited, name) for name in MESH_FIELDS})
        is_one_stage = mesh_only.model_dump() == edited.model_dump() or self._runs_mesh_of(edited)
        models = [model] if is_one_stage else [type(model)(mesh_only), model]
        return [OpenModel.of(each, self._cluster.local).with_memory_plan(self._cluster) for each in models]

    def _runs_mesh_of(self, config: DeploymentConfig) -> bool:
        return not self._on_trial and config.node_groups == self.good.model.config.node_groups

    async def _apply(self, stages: list[OpenModel]) -> None:
        self._watcher.record_applying()
        for stage in stages:
            self._use(stage)
            if failure := await self._finish_accepted_work(stage) or await self._try(stage):
                self._use(self._on_trial or self.good)
                self._watcher.record_outcome(failure)
                return
        if self._watcher.status.state == "applying":  # a later edit may have been rejected since
            self._watcher.record_outcome(None)

    async def _finish_accepted_work(self, stage: OpenModel) -> str | None:
        """Wait for the work that needs the present mesh. Returns why the edit fails, if it does."""
        dropped = {*self._cluster.placement.layout.nodes} - {*Layout.of(stage.model.config).nodes}

        def needs_present_mesh(ticket: Ticket) -> bool:
            accepted = ticket.accepted
            if accepted.model is stage.model and not ticket.is_stored:
                return False
            # Only for stored jobs must a model say which nodes they need.
            needed = accepted.model.optional_nodes_of(accepted.job) if ticket.is_stored else dropped
            return not dropped.isdisjoint(needed) or bool(stage.memory and not stage.memory.fits(accepted))

        def is_finished() -> bool:
            return dropped.isdisjoint(self._queue.backlog_nodes) and not any(
                map(needs_present_mesh, self._queue)
            )

        if not is_finished():
            log.info("the edit waits for accepted requests that its mesh could not serve")
        timeout_s = self.good.model.config.drain_timeout_s
        if await self._cluster.clock.until(is_finished, timeout_s):
            return None
        return (
            f"after {timeout_s:g} s (drain_timeout_s), accepted requests or jobs still need "
            f"{' and '.join(sorted(dropped)) or 'more memory than its mesh has'}; touch the file to try again"
        )

    async def _try(self, stage: OpenModel) -> str | None:
        """`startup_timeout_s` bounds the wait, but for a mesh that needs an absent host."""
        if self._supervisor.is_draining:
            return "the server is stopping"
        self._on_trial = stage
        self._supervisor.reconfigure(stage.model.config)
        await self._cluster.clock.until(lambda: not self._on_trial)
        return self._failure
