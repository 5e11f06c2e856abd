"""`WordLists` against the package's own `Blocklist`."""

import copy
import random

import pytest

from mstar.models.cosmos3.guardrail.words import WordLists

PHRASES = ["Dark  Lord", "ogre", "imp", "a.b-c", "naïve orc", "wight "]


@pytest.fixture
def blocklist(guardrail):
    blocklist = copy.copy(guardrail._checker._words._blocklist)
    del blocklist.censor_prompt  # which leaves the package's own
    blocklist.exact_match_words = PHRASES
    return blocklist


def misspelt(phrase, chance):
    letters = list(phrase)
    for _ in range(chance.randrange(4)):
        at = chance.randrange(len(letters) + 1)
        letters[at : at + chance.randrange(2)] = chance.choice(["", *"eoRx.- \n\x1fé\u212a"])
    return chance.choice(["", "the ", "x"]) + "".join(letters) + chance.choice(["", " runs", "s", "!"])


def test_the_verdicts_are_the_packages(blocklist):
    ours, chance = WordLists(copy.copy(blocklist)), random.Random(0)
    prompts = [misspelt(chance.choice(PHRASES), chance) for _ in range(2000)]
    expected = {prompt: blocklist.is_safe(prompt)[0] for prompt in prompts}
    assert 200 < sum(expected.values()) < len(expected) - 200, "too few of one verdict to compare"
    assert {prompt: ours.allow(prompt) for prompt in prompts} == expected


def test_the_package_is_shown_only_the_phrases_that_could_match(blocklist):
    assert WordLists(blocklist).allow("some progress")
    assert blocklist.exact_match_words == ["ogre"]


def test_the_whitelist_still_clears_a_word(blocklist):
    blocklist.whitelist_words = ["tr0ll"]
    words = WordLists(blocklist)
    assert words.allow("a *red* tr0ll") and not words.allow("a *red* troll")
