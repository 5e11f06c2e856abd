"""The checkpoint's tokenizer and chat template, without torch."""

import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import tokenizers

from mstar.config import ConfigError
from mstar.models import Refused
from mstar.models.checkpoint import read_json


class Tokenizer:
    def __init__(self, folder: Path, model_type: str) -> None:
        import transformers  # slow to import

        if not (folder / "tokenizer.json").is_file():
            raise ConfigError(
                "checkpoint: there is no tokenizer.json; transformers' save_pretrained writes one"
            )
        name = _class_name(folder, model_type)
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

    def encode(self, text: str) -> list[int]:
        """A raw prompt. The caller writes the whole of it, so special tokens are parsed as such."""
        with self._encoding:
            return list(self._encoder.encode(text))

    def encode_chat(
        self, messages: Sequence[Mapping[str, str]], variables: Mapping[str, object]
    ) -> list[int]:
        """Special tokens in a message stay text, so that it cannot end its turn and forge another."""
        if not self.has_template:
            raise Refused("this checkpoint has no chat template: use /v1/completions", "messages")
        try:
            with self._encoding:
                return list(
                    self._encoder.apply_chat_template(
                        messages,
                        add_generation_prompt=True,
                        sanitize_control_tokens=True,
                        return_dict=False,
                        **variables,
                    )
                )
        except (jinja2.TemplateError, ValueError) as error:
            raise Refused(f"the chat template does not take these messages: {error}", "messages") from None

    def decode(self, tokens: list[int]) -> str:
        return str(self._decoder.decode(tokens, skip_special_tokens=True))


def _class_name(folder: Path, model_type: str) -> str:
    """The class that AutoTokenizer picks. AutoTokenizer itself would import torch.

    The named classes rebuild parts of tokenizer.json, and so tokenize some texts differently.
    """
    if model_type == "qwen2":
        return "Qwen2Tokenizer"
    file = folder / "tokenizer_config.json"
    stated = read_json(file).get("tokenizer_class") if file.is_file() else None
    name = str(stated or ("Qwen2Tokenizer" if model_type == "qwen3" else "")).removesuffix("Fast")
    if name in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        return name
    # Some byte-level tokenizers state this class, which is for SentencePiece.
    if name == "LlamaTokenizer" and b'"ByteLevel"' not in (folder / "tokenizer.json").read_bytes():
        return name
    return "PreTrainedTokenizerFast"
