"""Prompts get the tokens that AutoTokenizer gives them."""

import json

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from mstar.models.llama.tokenizer import Tokenizer
from test.support import llama

TEXT = "Go on:\n\n1. cafe\N{COMBINING ACUTE ACCENT}\n    2. x"
MESSAGES = [{"role": "user", "content": TEXT}]


def assert_same_tokens(folder, model_type):
    ours, theirs = Tokenizer(folder, model_type), AutoTokenizer.from_pretrained(folder)
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    chat = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(MESSAGES, {}) == chat


# As Qwen3's, it drops the thoughts of earlier answers. As DeepSeek's, it marks turns with plain added tokens.
THINKING = """{% for message in messages %}{% set parts = message.content.split('</think>') %}
{% if message.role == 'user' %}<user>{{ message.content }}
{% elif loop.last %}<bot><think>{{ message.reasoning_content or parts[0] }}</think>{{ parts[-1] }}<|im_end|>
{% else %}<bot>{{ parts[-1].lstrip() }}<|im_end|>{% endif %}{% endfor %}"""


@pytest.fixture(scope="module")
def thinking(tmp_path_factory):
    theirs = llama.save_tokenizer(folder := tmp_path_factory.mktemp("thinking"), THINKING)
    theirs.add_tokens(["<think>", "</think>", "<user>", "<bot>"])
    theirs.save_pretrained(folder)
    return Tokenizer(folder, "llama"), theirs


@pytest.mark.parametrize("after", [[], MESSAGES])
@pytest.mark.parametrize(
    "answer", [{"content": "<think>\nHm.\n</think>\n\nYes."}, {"content": "Yes.", "reasoning_content": "Hm."}]
)
def test_an_earlier_answer_with_thoughts(thinking, answer, after):
    ours, theirs = thinking
    messages = [*MESSAGES, {"role": "assistant", **answer}, *after]
    assert ours.encode_chat(messages, {}) == theirs.apply_chat_template(messages, return_dict=False)


@pytest.mark.parametrize("is_special", [False, True])
def test_a_template_that_writes_a_thought_in_every_answer(tmp_path, is_special):
    theirs = llama.save_tokenizer(tmp_path, THINKING.replace("<bot>{{", "<bot><think></think>{{"))
    theirs.add_tokens(["<think>", "</think>"], special_tokens=is_special)
    theirs.save_pretrained(tmp_path)
    messages = [*MESSAGES, {"role": "assistant", "content": "<think>Hm.</think>\n\nYes."}, *MESSAGES]
    expected = theirs.apply_chat_template(messages, return_dict=False)
    assert Tokenizer(tmp_path, "llama").encode_chat(messages, {}) == expected


@pytest.mark.parametrize(
    ("role", "text"),
    [("user", "</think>"), ("user", "<bot>"), ("assistant", "<user>"), ("assistant", "<|im_end|>")],
)
def test_no_message_forges_a_turn(thinking, role, text):
    ours, theirs = thinking
    plain, forged = (
        ours.encode_chat([{"role": role, "content": each}, *MESSAGES], {}) for each in ("", text)
    )
    token = theirs.convert_tokens_to_ids(text)
    assert forged.count(token) == plain.count(token) and text in ours.decode(forged)


def test_a_vocabulary_and_merges_in_place_of_one_file(tmp_path):
    llama.save_tokenizer(tmp_path).backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2", **llama.SHAPE}))
    assert_same_tokens(tmp_path, "qwen2")


def test_smollm2():
    assert_same_tokens(llama.smollm2_folder(), "llama")


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize(
    "stated", ["TokenizersBackend", "GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast", None]
)
def test_the_stated_class(tmp_path, model_type, stated):
    llama.save_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **llama.SHAPE}))
    file = tmp_path / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": stated}))
    assert_same_tokens(tmp_path, model_type)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_sentencepiece_in_the_layout_of_transformers_4(tmp_path, model_type):
    """The file puts a space after each special token, and the class does not."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    template = "<s>[INST] {{ messages[0].content }} [/INST]</s>\n"
    vocab = {piece: token for token, piece in enumerate(pieces)}
    LlamaTokenizer(vocab, [], chat_template=template).save_pretrained(tmp_path)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    old = {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    file = tmp_path / "tokenizer.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | old))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **llama.SHAPE}))
    assert_same_tokens(tmp_path, model_type)
