"""Each rank's phase, live in a terminal. Elsewhere the log has a line for each change."""

import asyncio
import logging
import sys

from mstar.conductor.conductor import Conductor
from mstar.protocol.ranks import PHASES

REFRESH_S = 0.1
MOST_ROWS = 16


async def log_when_healthy(conductor: Conductor, url: str) -> None:
    def is_healthy() -> bool:
        return conductor.health().status == "healthy"

    while await conductor.clock.until(is_healthy):
        logging.getLogger("mstar").info("healthy: %s", url)
        await conductor.clock.until(lambda: not is_healthy())


async def show_startup(conductor: Conductor) -> None:
    if not sys.stderr.isatty():
        return
    logging.getLogger("mstar.phases").setLevel(logging.WARNING)
    await asyncio.sleep(REFRESH_S)  # the port answers first

    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def is_starting() -> bool:
        return conductor.health().status in ("starting", "degraded", "recovering")

    def picture() -> Text:
        text = Text()
        ranks = conductor.supervisor.rank_states()
        furthest_behind = sorted(ranks, key=lambda state: PHASES.index(state.phase))[:MOST_ROWS]
        for state in sorted(furthest_behind, key=lambda state: state.rank):
            done = PHASES.index(state.phase)
            text.append(f"rank {state.rank:<3} ")
            text.append("━━" * done, "green" if state.phase == "ready" else "cyan")
            text.append("━━" * (len(PHASES) - 1 - done), "bright_black")
            text.append(f" {state.phase}")
            if state.phase == "downloading" and state.heartbeat.download:
                text.append(
                    " {:.2f} of {:.2f} GB".format(*(count / 1e9 for count in state.heartbeat.download))
                )
            text.append("\n")
        return text.append(conductor.health().reason, "dim")

    while await conductor.clock.until(is_starting):
        with Live(picture(), console=Console(stderr=True), auto_refresh=False, transient=True) as live:
            while is_starting():
                live.update(picture(), refresh=True)
                await asyncio.sleep(REFRESH_S)
