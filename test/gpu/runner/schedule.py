"""`Schedule`: which stages run when, and for how long."""


class Schedule:
    """Up to `jobs` stages run side by side. The timed one starts last, and is told when it is alone."""

    def __init__(self, stages, jobs, stage_deadline_s):
        self._waiting = sorted(stages, key=lambda stage: stage.is_timed)
        self._jobs, self._stage_deadline_s = jobs, stage_deadline_s
        self._deadlines = {}  # of the running stages

    @property
    def is_over(self):
        return not self._waiting and not self._deadlines

    def advance(self, now):
        """Returns the stages that have ended since the last call."""
        ended = [stage for stage in self._deadlines if stage.has_ended(now)]
        for stage in ended:
            del self._deadlines[stage]
        while self._waiting and len(self._deadlines) < self._jobs:
            stage = self._waiting.pop(0)
            stage.start(now)
            # The timed stage's clock starts once it is alone, or a hang elsewhere would use up its time.
            self._deadlines[stage] = None if stage.is_timed else now + self._stage_deadline_s
        for stage, deadline in self._deadlines.items():
            if deadline is None and len(self._deadlines) == 1:
                stage.tell_it_is_alone()
                self._deadlines[stage] = now + self._stage_deadline_s
            elif deadline is not None and now > deadline:
                stage.stop(now, "timed out")
        return ended

    def stop(self, now, result):
        """Start no more stages, and stop the running ones. `advance` still has to see them end."""
        self._waiting.clear()
        for stage in self._deadlines:
            stage.stop(now, result)
