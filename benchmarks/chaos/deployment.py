"""Two hosts on loopback, and the faults that can strike them."""

import contextlib
import json
import random
import signal
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.chaos.workloads import Workload
from test.support.ranks import free_port
from test.support.server import Server

MESHES = [
    {"ranks": [0, 1, 2, 3], "tp_size": 2, "sp_size": 1},  # a replica on each host
    {"ranks": [0, 1, 2, 3], "tp_size": 1, "sp_size": 2},
    {"ranks": [0, 2, 3, 1], "tp_size": 1, "sp_size": 2, "min_sp_size": 1},  # both replicas span the hosts
    {"ranks": [2, 3, 0, 1], "tp_size": 2, "sp_size": 2, "min_sp_size": 1},  # one, led from the follower
]
SILENCE_S = 3  # what a freeze takes to find. Less, and busy cores would pass for one


class Footprint(NamedTuple):
    processes: int
    megabytes: float  # resident, of the leader and its template, which outlive every fault
    descriptors: int  # theirs, less connections
    shared_megabytes: float  # of the memory files that they hold, such as the kept weights
    files: int  # in the hosts' temporary folders


class Deployment(contextlib.ExitStack):
    def __init__(self, workload: Workload, folder: Path, flags: list[str], dice: random.Random) -> None:
        super().__init__()
        self.struck: list[psutil.Process] = []
        self._workload, self._folder, self._flags, self._dice = workload, folder, flags, dice
        self._file, self._temp, self._port = folder / "deployment.json", folder / "t", free_port()
        self._config = workload.deployment(folder) | {"max_restarts": 1000, "heartbeat_timeout_s": SILENCE_S}
        self._mesh = MESHES[0]

    def start(self) -> None:
        self._temp.mkdir()
        self._write(self._text())
        self.leader = self.enter_context(self._host(0, "--watch-config"))
        self._follower = self._host(1).__enter__()
        self.callback(lambda: self._follower.close())
        self.wait_until_whole()

    def kill_rank(self) -> None:
        self._signal_rank(signal.SIGKILL)

    def freeze_rank(self) -> None:
        self._signal_rank(signal.SIGSTOP)

    def kill_host(self) -> None:
        self._follower.close()
        self.leader.wait_for_health("degraded", "host 1")
        self._follower = self._host(1).__enter__()

    def edit_mesh(self, mesh: dict[str, Any] | None = None) -> None:
        mesh = mesh or self._dice.choice([each for each in MESHES if each is not self._mesh])
        if mesh is not self._mesh:
            self._mesh = mesh
            self._edit(self._text(), "applying", "applied")

    def edit_limits(self) -> None:
        self._config["max_queued_requests"] = self._config.get("max_queued_requests", 64) + 1
        self._edit(self._text(), "applying", "applied")

    def edit_badly(self) -> None:
        self._edit(self._text()[:-1], "rejected")
        self._edit(self._text(), "applying", "applied")

    def wait_until_whole(self) -> None:
        def is_whole() -> bool:
            status = self.leader.status()
            if "its mesh failed to start" in (status["config"]["error"] or ""):  # it was struck twice
                self._edit(self._text(), "applying", "applied")
                return False
            return status["status"] == "healthy" and status["config"]["state"] != "applying"

        self.leader.wait_for(is_whole, "every rank to serve")
        if self.leader.status()["config"]["state"] != "applied":
            raise SystemExit(f"a good edit was not applied:\n{self.leader.log}")

    def footprint(self) -> Footprint:
        """On the first mesh, with no request running."""
        self.edit_mesh(MESHES[0])
        self.wait_until_whole()
        time.sleep(1)  # what is freed in the background
        conductor = psutil.Process(self.leader.process.pid)
        lasting = [conductor, *conductor.children()]
        links = [link for each in lasting for link in Path(f"/proc/{each.pid}/fd").iterdir()]
        shared = {
            link.stat().st_ino: link.stat().st_blocks for link in links if "memfd:" in str(link.readlink())
        }
        return Footprint(
            len(self.leader.descendants()) + len(self._follower.descendants()) + 2,
            round(sum(each.memory_info().rss for each in lasting) / 1e6),
            len(links) - len(conductor.net_connections("tcp")),
            round(sum(shared.values()) * 512 / 1e6, 1),
            sum(not each.is_dir() for each in self._temp.rglob("*")),
        )

    def _host(self, index: int, *flags: str) -> Server:
        place = "--nnodes", 2, "--node-rank", index, "--master-addr", "127.0.0.1", "--master-port", self._port
        env = {"MSTAR_CLUSTER_TOKEN": "for the chaos run", "TMPDIR": str(self._temp)}
        return Server(self._file, self._folder, *place, *flags, *self._flags, env=env, healthy=False)

    def _signal_rank(self, number: signal.Signals) -> None:
        """Hit a rank that serves or is still starting, and check that the fault names it."""
        rank = self._dice.randrange(4)

        def hit() -> dict[str, Any] | None:
            status = self.leader.status()
            state, domains = status["ranks"][rank], {each["domain"]: each for each in status["domains"]}
            if not state["pid"] or domains.get(state["domain"], {}).get("state") not in (
                "starting",
                "serving",
            ):
                return None
            with contextlib.suppress(psutil.NoSuchProcess):
                (process := psutil.Process(state["pid"])).send_signal(number)
                self.struck.append(process)
                return status
            return None

        def outcome() -> dict[str, Any] | None:
            """A rank whose mesh was being replaced may go with no fault."""
            status = self.leader.status()
            is_replaced = status["ranks"][rank]["pid"] != before["ranks"][rank]["pid"]
            return status if is_replaced or status["last_fault"] != before["last_fault"] else None

        before = self.leader.wait_for(hit, f"a process of rank {rank}")
        fault = self.leader.wait_for(outcome, "the fault to be found")["last_fault"]
        if fault != before["last_fault"] and fault["ranks"] != [rank]:
            raise SystemExit(f"{number.name} to rank {rank} was reported as: {fault['reason']}")

    def _text(self) -> str:
        return json.dumps(self._config | {"node_groups": self._workload.node_groups(self._mesh)})

    def _write(self, text: str) -> None:
        (draft := self._file.with_suffix(".new")).write_text(text)
        draft.replace(self._file)

    def _edit(self, text: str, *states: str) -> None:
        before = self.leader.status()["config"]
        self._write(text)
        self.leader.wait_for(
            lambda: (now := self.leader.status()["config"]) != before and now["state"] in states,
            f"the edit to be {' or '.join(states)}",
        )
