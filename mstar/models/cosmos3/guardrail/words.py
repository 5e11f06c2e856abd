"""`WordLists`: the package's `Blocklist`, in far less time, and without its faults on `*` and on phrases."""

import re
from pathlib import Path
from typing import Any

from mstar.models.cosmos3.guardrail.files import WORD_LISTS

MARK = "\N{FULL BLOCK}"  # of a listed word. No prompt has it, since the package keeps only ASCII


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
        blocklist.censor_prompt = self._censor_prompt
        self._patterns = {
            phrase: re.compile(".?".join(map(re.escape, _normal(phrase))))
            for phrase in blocklist.exact_match_words
        }

    def allow(self, prompt: str) -> bool:
        """The package takes a `*` for a vowel, so a listed word could also hide beside one or around it."""
        readings = {prompt, prompt.replace("*", " "), prompt.replace("*", "")}
        return all(map(self._allow_reading, filter(None, readings)))

    def _allow_reading(self, prompt: str) -> bool:
        text = _normal(re.sub(r"[^\x00-\x7f]", " ", prompt))
        self._blocklist.exact_match_words = [
            phrase for phrase, pattern in self._patterns.items() if pattern.search(text)
        ]
        is_safe, _ = self._blocklist.is_safe(prompt)
        return bool(is_safe)

    def _censor_prompt(self, prompt: str) -> tuple[bool, str]:
        """The package's own marks its finds with `*`, and so takes any `*` for one."""
        censored = self._blocklist.profanity.censor(prompt, censor_char=MARK)
        # A listed phrase becomes one word, after which the whitelist would restore the wrong ones, or raise.
        if len(censored.split()) == len(prompt.split()):
            censored = self._blocklist.uncensor_whitelist(prompt, censored)
        return MARK in censored, ""


def _normal(text: str) -> str:
    return " ".join(text.lower().split())


def _check_readable(folder: Path) -> None:
    """The package passes over a list that it cannot read."""
    for name in WORD_LISTS:
        texts = [file.read_text() for file in (folder / name).iterdir() if not file.is_dir()]
        if name == "custom" and not any(map(str.strip, texts)):
            raise ValueError(f"{folder / name} lists no word")
