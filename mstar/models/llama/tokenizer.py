"""The checkpoint's tokenizer and chat template, without torch."""

import contextlib
import logging
import re
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import tokenizers

from mstar.config import ConfigError
from mstar.models import Refused
from mstar.models.checkpoint import read_json

log = logging.getLogger("mstar.checkpoint")

BYTE_LEVEL = ("GPT2Tokenizer", "Qwen2Tokenizer")
# No turn marks, though some tokenizers call them special and some templates write them in every answer.
THOUGHT_MARKS = {"<think>", "</think>", "[THINK]", "[/THINK]"}

# A chat from which to learn what the template writes around a turn.
ANSWER = "An answer."
QUESTION = {"role": "user", "content": "A question?"}
EXCHANGE = (QUESTION, {"role": "assistant", "content": ANSWER})


class Tokenizer:
    def __init__(self, folder: Path, model_type: str) -> None:
        import transformers  # slow to import

        name = _class_name(folder, model_type)
        has_parts = name in BYTE_LEVEL and all(
            (folder / each).is_file() for each in ("vocab.json", "merges.txt")
        )
        if not (has_parts or (folder / "tokenizer.json").is_file()):
            raise ConfigError(
                "checkpoint: there is no tokenizer.json; transformers' save_pretrained writes one"
            )
        try:
            # The flow checks lengths, so turn off the tokenizer's warning about long prompts.
            self._encoder = getattr(transformers, name).from_pretrained(folder, model_max_length=sys.maxsize)
        except Exception as error:
            raise ConfigError(f"checkpoint: cannot read the tokenizer: {error}") from None
        self.has_template = bool(self._encoder.chat_template)
        # Encoding mutates the tokenizer, and is called from several threads.
        self._encoding = threading.Lock()
        # A copy, so that decoding on the event loop never waits for that lock.
        self._decoder = tokenizers.Tokenizer.from_str(self._encoder.backend_tokenizer.to_str())
        added = self._encoder.added_tokens_decoder
        self._special_ids = {token.content: number for number, token in added.items() if token.special}
        self._special = _any_of(self._special_ids)
        plain = [token.content for token in added.values() if not token.special and token.content.strip()]
        marks = [*self._special_ids, *self._between_turns(plain)]
        self._turn_marks = _any_of(set(marks) - THOUGHT_MARKS)
        stated, template = self._encoder.chat_control_tokens or (), str(self._encoder.chat_template)
        self._controls = _any_of([*marks, *(name for name in plain if name in stated or name in template)])
        self.turn_ends = self._find_turn_ends()
        if self.has_template:
            self._try_template()

    def encode(self, text: str) -> list[int]:
        """A raw prompt. The caller writes the whole of it, so special tokens are parsed as such."""
        with self._encoding:
            return list(self._encoder.encode(text))

    def encode_chat(
        self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, object]
    ) -> list[int]:
        """Control tokens in a message stay text, so that it cannot end its turn and forge another.

        An earlier answer keeps those that mark no turn, such as <think>, since templates look for them.
        """
        from transformers.utils.chat_template_utils import mark_control_tokens

        if not self.has_template:
            raise Refused("this checkpoint has no chat template: use /v1/completions", "messages")
        marked = [
            mark_control_tokens(each, self._turn_marks if each["role"] == "assistant" else self._controls)
            for each in messages
        ]
        try:
            text = self._render(marked, add_generation_prompt=True, **variables)
            with self._encoding:
                encoded = self._encoder(text, add_special_tokens=False, sanitize_control_tokens=True)
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise Refused(f"the chat template does not take these messages: {error}", "messages") from None
        if variables.get("enable_thinking") is False and text.rstrip().endswith(("<think>", "[THINK]")):
            raise Refused(
                "this checkpoint's chat template always opens a thought, so leave enable_thinking and "
                "reasoning_effort out",
                "chat_template_kwargs",
                code="unsupported_parameter",
            )
        return list(encoded["input_ids"])

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        spelt = {name for text in texts for name in self._special.findall(text)}
        return {self._special_ids[name]: name for name in spelt}

    def decode(self, tokens: list[int]) -> str:
        return str(self._decoder.decode(tokens, skip_special_tokens=True))

    def _render(self, messages: Sequence[Mapping[str, str]], **variables: Any) -> str:
        return str(self._encoder.apply_chat_template(list(messages), tokenize=False, **variables))

    def _try_template(self) -> None:
        """Only a warning, since raw prompts need no template."""
        try:
            self._render([QUESTION], add_generation_prompt=True)
        except Exception as error:
            log.warning("the chat template fails on a plain question, so chats may be refused: %s", error)

    def _between_turns(self, names: list[str]) -> list[str]:
        """Return the `names` that the template writes in a plain chat. Not all turn marks are special."""
        for opening in ([{"role": "system", "content": "A rule."}], []):
            with contextlib.suppress(Exception):  # a template may raise anything
                chat = self._render([*opening, *EXCHANGE, QUESTION])
                return [name for name in names if name in chat]
        return names

    def _find_turn_ends(self) -> frozenset[int]:
        """The tokenizer's end token, and the special token with which the template closes an answer."""
        ends = {self._encoder.eos_token_id} - {None}
        with contextlib.suppress(Exception):
            if closing := self._special.match(self._render(EXCHANGE).partition(ANSWER)[2].lstrip()):
                ends.add(self._special_ids[closing[0]])
        return frozenset(ends)


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


def _class_name(folder: Path, model_type: str) -> str:
    """The class that AutoTokenizer picks. AutoTokenizer itself would import torch.

    The named classes rebuild parts of tokenizer.json, and so tokenize some texts differently.
    """
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    if model_type == "mistral":
        return "PreTrainedTokenizerFast"
    file = folder / "tokenizer_config.json"
    stated = read_json(file).get("tokenizer_class") if file.is_file() else None
    name = str(stated or ("Qwen2Tokenizer" if model_type == "qwen3" else "")).removesuffix("Fast")
    if name in BYTE_LEVEL:
        return name
    # Some byte-level tokenizers state this class, which is for SentencePiece.
    whole = folder / "tokenizer.json"
    if name == "LlamaTokenizer" and whole.is_file() and b'"ByteLevel"' not in whole.read_bytes():
        return name
    return "PreTrainedTokenizerFast"
