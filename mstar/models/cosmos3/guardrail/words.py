"""`WordLists`: the package's `Blocklist`, with the same verdicts in far less time."""

import re
from pathlib import Path
from typing import Any

from mstar.models.cosmos3.guardrail.files import WORD_LISTS


class WordLists:
    """The package runs difflib on every pair of a listed phrase and a prompt's word, while the rank waits.

    It takes the two for alike only where the prompt has at most one more character, so a search for that
    tells which few phrases it needs to see.
    """

    def __init__(self, blocklist: Any) -> None:
        _check_readable(Path(blocklist.checkpoint_dir))
        if blocklist.guardrail_partial_match_letter_count > 0.5:
            raise ValueError("this release of it matches phrases more loosely than mstar knows")
        self._blocklist = blocklist
        self._patterns = {
            phrase: re.compile(".?".join(map(re.escape, _normal(phrase))))
            for phrase in blocklist.exact_match_words
        }

    def allow(self, prompt: str) -> bool:
        text = _normal(re.sub(r"[^\x00-\x7f]", " ", prompt))
        self._blocklist.exact_match_words = [
            phrase for phrase, pattern in self._patterns.items() if pattern.search(text)
        ]
        is_safe, _ = self._blocklist.is_safe(prompt)
        return bool(is_safe)


def _normal(text: str) -> str:
    return " ".join(text.lower().split())


def _check_readable(folder: Path) -> None:
    """The package passes over a list that it cannot read."""
    for name in WORD_LISTS:
        texts = [file.read_text() for file in (folder / name).iterdir() if not file.is_dir()]
        if name == "custom" and not any(map(str.strip, texts)):
            raise ValueError(f"{folder / name} lists no word")
