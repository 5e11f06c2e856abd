"""Reading a video's words back from its frames."""

import numpy as np

from demo.clips import COLOURS, DIRECTIONS

ROUND_BELOW = 0.89  # of its box. A circle fills 0.79, and a square all of it


def words_of(frames: np.ndarray) -> tuple[str, str, str | None]:
    """Return the colour, the shape and any direction of uint8 frames [frames, height, width, 3]."""
    is_painted = np.ptp(frames.astype(int), axis=-1) > 70  # the background is grey
    paint = frames[0][is_painted[0]].mean(0)
    colour = min(COLOURS, key=lambda name: np.linalg.norm(paint - COLOURS[name]))
    rows, columns = np.nonzero(is_painted[0])
    shape = "circle" if len(rows) < ROUND_BELOW * (np.ptp(rows) + 1) * (np.ptp(columns) + 1) else "square"
    first, last = (np.argwhere(is_painted[at]).mean(0)[::-1] for at in (0, -1))
    ways = (
        name
        for name, heading in DIRECTIONS.items()
        if np.linalg.norm(last - first - 24 * np.array(heading)) < 12
    )
    return colour, shape, next(ways, None)
