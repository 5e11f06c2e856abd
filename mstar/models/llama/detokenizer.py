"""Incremental detokenization, with stop strings."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """Emits only whole characters, and holds back text that may be the start of a stop string."""

    def __init__(
        self, decode: Callable[[list[int]], str], stops: Sequence[str], prompt: Sequence[int] = ()
    ) -> None:
        self.stopped = False
        self._decode = decode
        self._stops = stops
        # New tokens are decoded with the previous ones as context: SentencePiece drops a leading space.
        self._context = list(prompt)
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """Add a token, and return the new text that is safe to stream."""
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(INCOMPLETE):
            return ""
        self._context, self._pending = self._pending, []
        text = self._before_stop(self._held + text)
        certain = len(text) if self.stopped else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """The text still held back, after the last token."""
        return "" if self.stopped else self._before_stop(self._held + self._pending_text())

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _before_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = bool(found)
        return text[: min(found, default=len(text))]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) for stop in self._stops if stop.startswith(text[at:]))
        return next(starts, len(text))
