"""`Schedule`: which stages run when, and for how long."""

# The longest first, so that none runs by itself at the end. Stages that are not named here follow.
FIRST = [
    "compile",
    "memory",
    "resuming",
    "kept_weights",
    "cosmos3",
    "families",
    "llama",
    "recovery",
    "resuming_text",
    "collectives",
    "order",
]


class Schedule:
    """Up to `jobs` stages work side by side. One that asks to be alone waits until no other has work."""

    def __init__(self, stages, jobs, stage_deadline_s):
        self._unstarted = sorted(stages, key=lambda stage: [*FIRST, stage.name].index(stage.name))
        self._jobs, self._stage_deadline_s = jobs, stage_deadline_s
        self._deadlines = {}  # of the working stages
        self._waiting = []  # these have no deadline of their own, or a hang elsewhere would use it up

    @property
    def running(self):
        return [*self._deadlines, *self._waiting]

    @property
    def is_over(self):
        return not self._unstarted and not self.running

    def advance(self, now):
        """Returns the stages that have ended since the last call."""
        ended = [stage for stage in self.running if stage.has_ended(now)]
        self._waiting = [stage for stage in self._waiting if stage not in ended]
        for stage, deadline in list(self._deadlines.items()):
            if stage in ended:
                del self._deadlines[stage]
            elif stage.turn.is_wanted:
                del self._deadlines[stage]
                self._waiting.append(stage)
            elif now > deadline:
                stage.stop(now, "timed out")
        while self._unstarted and len(self._deadlines) < self._jobs:
            (stage := self._unstarted.pop(0)).start(now)
            self._deadlines[stage] = now + self._stage_deadline_s
        if self._waiting and not self._deadlines:
            # The last to ask has prepared the most, so it has the most memory to give back.
            (stage := self._waiting.pop()).turn.give()
            self._deadlines[stage] = now + self._stage_deadline_s
        return ended

    def stop(self, now, result):
        """Start no more stages, and stop the running ones. `advance` still has to see them end."""
        self._unstarted.clear()
        for stage in self.running:
            stage.stop(now, result)
