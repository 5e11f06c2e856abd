"""What a word without quotes means.

Files come from YAML 1.1, in which M* reads them, and from YAML 1.2 and JSON. Switches follow 1.1, so `no` is
false. Dates and 16:9 stay text, as in 1.2. A number on which the two disagree is refused.
"""

import math
import re

from mstar.config.errors import name_value
from mstar.config.spellings import BOOLEANS, read_number

CURLY_QUOTES = tuple("\u201c\u201d\u201e\u2018\u2019")
NOT_FINITE = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}


def read_plain(word: str) -> object:
    lower = word.lower()
    if lower in ("", "~", "null"):
        return None
    if lower in BOOLEANS:
        return BOOLEANS[lower]
    if re.fullmatch(r"[-+]?0[0-7]{1,40}", word) and int(word, 8) != int(word):
        raise ValueError(
            f"{word} is {int(word, 8)} in YAML 1.1 and {int(word)} in YAML 1.2; "
            "write it without the leading zero, or in quotes if it is text"
        )
    if re.fullmatch(r"[-+]?0(x[0-9a-fA-F]{1,40}|o[0-7]{1,40}|b[01]{1,80})", word):
        return int(word, 0)
    if word.startswith(CURLY_QUOTES):
        raise ValueError(f"{name_value(word)} is in curly quotes; use straight ones")
    number = read_number(word)
    return NOT_FINITE.get(lower, word) if number is None else number


def check_characters(text: str) -> str:
    """The text with JSON's surrogate pairs joined."""
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if "\ufffd" in text:
        raise ValueError(f"{name_value(text)} holds bytes that are not text; save the file as UTF-8")
    return text
