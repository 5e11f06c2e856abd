"""Bodies, forms and data URIs: any input is read rightly or refused, at a cost in proportion to its size."""

import base64
import contextlib
import json
import sys
import time
import tracemalloc
from urllib.parse import urlencode

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mstar import bounded_json
from mstar.media.uploads import FIELDS, take_uploads
from mstar.models import Refused
from mstar.server import forms
from mstar.server.errors import error_response
from mstar.server.parsing import parse_body
from mstar.server.standard_fields import TYPES, check_text_fields
from test.support.wire import FORM, form

JSON, URL_ENCODED = "application/json", "application/x-www-form-urlencoded"
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)

texts = st.text(st.sampled_from('a1 é🦊"\\\r\n-&=%+;\0'), max_size=12)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "text", "image_url", "é"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)
fields = st.dictionaries(st.text("abé[]", min_size=1, max_size=4), texts.filter(bool), max_size=4)
SPLINTERS = [
    b"",
    b"\xff",
    b"\r\n",
    b"--edge",
    b'"',
    b"\\ud800",
    b"[",
    b"{",
    b"1e999",
    b"NaN",
    b"%",
    b";",
    b"\0",
]
edits = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 9), st.sampled_from(SPLINTERS)), max_size=3)
SAMPLES = {
    JSON: b'{"text": "a", "seed": 12, "model_kwargs": "{\\"a\\": [1.5, {}]}", "b": [1, null]}',
    URL_ENCODED: b"text=a+%C3%A9&seed=12&model_kwargs=%7B%22a%22%3A1%7D",
    FORM: form(("text", "a"), ("files", b"\x89PNG"), ("model_kwargs", '{"a": 1}')),
}


def parse(data, content_type=JSON):
    return parse_body(bytearray(data), content_type, ("files",), ("model_kwargs",))


def damaged(data, changes):
    for at, length, splinter in changes:
        at %= len(data) + 1
        data = data[:at] + splinter + data[at + length :]
    return data


@contextlib.contextmanager
def at_worst_refused():
    try:
        yield
    except Refused as refusal:
        reply = error_response(refusal)
        assert reply.status_code in (400, 413) and len(reply.body) < 10_000


@seeded
@given(st.dictionaries(texts, values, max_size=4), st.booleans(), st.sampled_from([JSON, URL_ENCODED, ""]))
def test_json_is_read_as_it_was_written_whatever_its_label(body, is_escaped, label):
    read = parse(json.dumps(body, ensure_ascii=is_escaped).encode(), label).fields
    assert read == {name: value for name, value in body.items() if value is not None}


@seeded
@given(
    fields,
    st.lists(st.lists(st.sampled_from([b"\r\n", b"--", b"edg", b"\xff"])).map(b"".join)),
    st.integers(1, 99),
)
def test_a_form_is_read_as_it_was_written_wherever_its_pieces_end(body, files, piece_bytes):
    assert parse(urlencode(body).encode(), URL_ENCODED).fields == body
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forms, "PIECE_BYTES", piece_bytes)
        parsed = parse(form(*body.items(), *(("files", file) for file in files)), FORM)
    assert (parsed.fields, parsed.files) == (body, tuple(files))


@pytest.mark.parametrize("text", ["一只狐狸".encode("gbk"), "лиса".encode("cp1251"), b"caf\xe9"], ids=ascii)
def test_text_in_another_encoding_is_refused(text):
    for data, label in (
        (form(("prompt", "HERE")).replace(b"HERE", text), FORM),
        (urlencode({"prompt": text}).encode(), URL_ENCODED),
        (b"prompt=" + text, URL_ENCODED),
        (b'{"prompt": "' + text + b'"}', JSON),
    ):
        with pytest.raises(Refused, match="UTF-8") as caught:
            parse(data, label)
        assert caught.value.status == 400
    named = form(("files", b"bytes")).replace(b'filename="a"', b'filename="' + text + b'"')
    assert parse(named, FORM).files == (b"bytes",)


def test_of_a_forms_empty_fields_only_the_negative_prompt_counts():
    assert parse(form(("seed", ""), ("negative_prompt", "")), FORM).fields == {"negative_prompt": ""}


def test_a_form_that_is_cut_anywhere_is_refused():
    whole = form(("prompt", "a"), ("files", b"bytes"), ("seed", 123))
    for length in range(len(whole.rstrip())):
        with pytest.raises(Refused):
            parse(whole[:length], FORM)


@pytest.mark.parametrize("label", SAMPLES)
@seeded
@given(changes=edits, label_changes=edits.map(lambda each: each[2:]))
def test_a_damaged_body_is_read_or_refused(label, changes, label_changes):
    with at_worst_refused():
        parsed = parse(
            damaged(SAMPLES[label], changes), damaged(label.encode(), label_changes).decode("latin-1")
        )
        json.dumps(parsed.fields, allow_nan=False, ensure_ascii=False).encode()


@seeded
@given(st.binary(max_size=200), st.sampled_from(FIELDS), edits, values)
def test_a_data_uri_gives_its_bytes_and_anything_else_is_read_or_refused(data, name, changes, other):
    uri = b"data:image/png;base64," + base64.encodebytes(data)
    for whole in (uri.decode(), {"image_url": uri.decode()}, json.dumps({"image_url": uri.decode()})):
        assert take_uploads({name: whole}, ()).first.data == data
    for value in (damaged(uri, changes).decode("latin-1"), other, json.dumps(other)):
        with at_worst_refused():
            take_uploads({name: value}, ())


@seeded
@given(st.sampled_from(sorted(TYPES)), values, values)
def test_standard_fields_that_pass_are_safe_for_a_plain_model(name, value, content):
    with at_worst_refused():
        check_text_fields({name: value})
    with at_worst_refused():
        check_text_fields({"messages": [{"role": "user", "content": content}]})
        assert isinstance(content, str | None) or all(isinstance(part["type"], str) for part in content)


SIZE = 2**20
COSTLY = {
    "deep lists": (b'{"a": [' + (b"[" * 80 + b"]" * 80 + b",") * (SIZE // 161) + b"0]}", JSON),
    "one deep list": (b'{"a": ' + b"[" * 600 + b"]" * 600 + b"}" + b" " * SIZE, JSON),
    "deep in a field": (form(("model_kwargs", '{"a":' * 50_000 + " " * SIZE)), FORM),
    "tiny values": (b'{"a": [' + b"0," * (SIZE // 2) + b"0]}", JSON),
    "one long number": (b'{"a": ' + b"9" * SIZE + b"}", JSON),
    "names before spaces": ((b'"a":' + b" " * 1000) * (SIZE // 1000), JSON),
    "many parts": (form(*[(at, "x") for at in range(SIZE // 50)]), FORM),
    "an endless header": (b"--edge\r\nContent-Disposition: " + b'";' * (SIZE // 2), FORM),
    "a long name": (form(("n" * 3000, b"")) + b" " * SIZE, FORM),
    "many pairs": (b"a=1&" * (SIZE // 4), URL_ENCODED),
    "escapes": (b"a=" + b"%41" * SIZE, URL_ENCODED),
}


@pytest.mark.parametrize("kind", COSTLY)
def test_a_costly_body_is_refused_cheaply(kind):
    data, label = COSTLY[kind]
    began = time.thread_time()
    tracemalloc.start()
    try:
        with pytest.raises(Refused) as caught:
            parse(data, label)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data)
    finally:
        tracemalloc.stop()
    assert time.thread_time() - began < 1
    assert caught.value.status in (400, 413)


def test_python_runs_between_two_floats_so_that_the_gil_can_pass():
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame))
    try:
        parse(b'{"a": [' + b"0.5," * 1000 + b"0]}")
        bounded_json.loads("[" + "0.5," * 1000 + "0]")
    finally:
        sys.setprofile(None)
    assert len(calls) > 2000


def test_an_error_quotes_a_bounded_part():
    assert len(error_response(Refused("é\ud800" * 10**5, "x" * 10**5)).body) < 5000
    assert bounded_json.excerpt({"a": [1, "é"]}) == ascii({"a": [1, "é"]})
    assert bounded_json.excerpt(["x" * 10**6] * 10**5) == "['" + "x" * 78
