"""Incremental detokenization, with stop strings.

tokenizers' `DecodeStream` raises where a model samples a stray byte after a newline, and cannot flush.
"""

from collections.abc import Callable, Mapping, Sequence

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
SURROGATES = range(0xD800, 0xE000)


class Detokenizer:
    """Emits only whole characters, and holds back text that may be the start of a stop string.

    `decode` leaves special tokens out. `specials` has the text of those that stop strings spell.
    """

    def __init__(
        self,
        decode: Callable[[list[int]], str],
        stops: Sequence[str],
        prompt: Sequence[int] = (),
        specials: Mapping[int, str] | None = None,
    ) -> None:
        self.stopped = False
        self._decode = decode
        # Until it is emitted, the text has a lone surrogate for each of them, which no decoding gives.
        self._marks = {token: chr(code) for token, code in zip(specials or {}, SURROGATES, strict=False)}
        self._unmarked = dict.fromkeys(map(ord, self._marks.values()))
        self._stops = {*stops, *(self._marked(stop, specials or {}) for stop in stops)}
        # New tokens are decoded with the previous ones as context: SentencePiece drops a leading space.
        self._context = list(prompt)
        self._pending: list[int] = []
        self._held = ""

    def add(self, token: int) -> str:
        """Add a token, and return the new text that is safe to stream."""
        self._pending.append(token)
        text = self._pending_text()
        mark = self._marks.get(token, "")
        if not mark and (not text or text.endswith(INCOMPLETE)):
            return ""
        if text:
            self._context, self._pending = self._pending, []
        text = self._before_stop(self._held + text + mark)
        certain = len(text) if self.stopped else self._start_of_possible_stop(text)
        self._held = text[certain:]
        return text[:certain].translate(self._unmarked)

    def finish(self) -> str:
        """The text still held back, after the last token."""
        rest = "" if self.stopped else self._before_stop(self._held + self._pending_text())
        return rest.translate(self._unmarked)

    def _marked(self, stop: str, specials: Mapping[int, str]) -> str:
        for token in sorted(self._marks, key=lambda token: -len(specials[token])):
            stop = stop.replace(specials[token], self._marks[token])
        return stop

    def _pending_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]

    def _before_stop(self, text: str) -> str:
        found = [text.index(stop) for stop in self._stops if stop in text]
        self.stopped = bool(found)
        return text[: min(found, default=len(text))]

    def _start_of_possible_stop(self, text: str) -> int:
        starts = (at for at in range(len(text)) for stop in self._stops if stop.startswith(text[at:]))
        return next(starts, len(text))
