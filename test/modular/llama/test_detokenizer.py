"""However tokens cut a text, its pieces add up to the whole and stop in the same place."""

from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from mstar.models.llama.detokenizer import Detokenizer

TEXT = st.text("ab é語🙂", max_size=20)


def stream(detokenizer, tokens):
    pieces = []
    for token in tokens:
        pieces.append(detokenizer.add(token))
        if detokenizer.stopped:
            break
    return [*pieces, detokenizer.finish()]


def decode_bytes(tokens):
    return b"".join(tokens).decode(errors="replace")


@settings(deadline=None)
@given(TEXT, st.integers(1, 5), st.lists(st.text("ab語", min_size=1, max_size=3), max_size=1))
def test_pieces_are_whole_characters_and_end_before_the_stop(text, width, stops):
    data, detokenizer = text.encode(), Detokenizer(decode_bytes, stops)
    pieces = stream(detokenizer, [data[at : at + width] for at in range(0, len(data), width)])
    assert "".join(pieces) == (text.partition(stops[0])[0] if stops else text)
    assert detokenizer.stopped == any(stop in text for stop in stops)


def test_only_a_possible_stop_is_held_back():
    assert stream(Detokenizer(decode_bytes, ["END"]), [b"aE", b"N", b"d", b"E"]) == ["a", "", "ENd", "", "E"]


def test_the_earliest_of_several_stops_counts():
    assert stream(Detokenizer(decode_bytes, ["c", "b"]), [b"abc"]) == ["a", ""]


def test_a_character_cut_off_by_the_limit_is_marked():
    assert stream(Detokenizer(decode_bytes, []), [b"a", b"\xe8"]) == ["a", "", "\N{REPLACEMENT CHARACTER}"]


def test_sentencepiece_keeps_its_spaces_and_its_byte_fallback():
    vocabulary = {"▁one": 0, "▁two": 1, "<0xC3>": 2, "<0xA9>": 3, "<s>": 4}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokens = [1, 2, 3, 2, 3, 4, 0]
    assert "".join(stream(Detokenizer(tokenizer.decode, []), tokens)) == "twoéé one"
    assert "".join(stream(Detokenizer(tokenizer.decode, [], prompt=[0]), tokens)) == " twoéé one"
