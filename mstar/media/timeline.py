"""A clip's frame rate, and which of its frames are on screen at the ticks of another rate."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Iterable
from fractions import Fraction
from itertools import pairwise

UNSTATED_RATE = Fraction(24)  # of a single frame


class Timeline:
    def __init__(self, times: Iterable[int], time_base: Fraction, stated_rate: Fraction | None) -> None:
        """`times` are those of one frame or more, in units of `time_base`."""
        self._times, self._time_base = sorted(set(times)), time_base
        self.rate = stated_rate or UNSTATED_RATE
        if gaps := [later - earlier for earlier, later in pairwise(self._times)]:
            usual = statistics.median_low(gaps) * time_base
            # The stated rate is the more exact, since times are rounded. Where the rate varies, it can be
            # anything up to that of the clock.
            if abs(1 / self.rate - usual) > max(min(time_base, usual / 4), usual / 10):
                self.rate = Fraction(f"{float(1 / usual):.2g}")

    def frames_at(self, fps: float) -> int:
        """How many ticks it lasts."""
        length = (self._times[-1] - self._times[0]) * self._time_base + 1 / self.rate
        return math.ceil((length - self._slack(fps)) / _tick(fps))

    def pick(self, count: int, fps: float, from_end: bool) -> list[int]:
        """The time of the frame for each tick. The ticks start on its first frame, or end on its last."""
        step, slack = _tick(fps) / self._time_base, self._slack(fps) / self._time_base
        first = Fraction(self._times[0])
        start = max(first, self._times[-1] - (count - 1) * step) if from_end else first
        return [self._times[bisect_left(self._times, start + at * step + slack) - 1] for at in range(count)]

    def _slack(self, fps: float) -> Fraction:
        """How late a frame may be for its tick, so that jitter neither drops nor repeats it."""
        return min(1 / self.rate, _tick(fps)) / 2


def _tick(fps: float) -> Fraction:
    return 1 / Fraction(fps).limit_denominator(1001)
