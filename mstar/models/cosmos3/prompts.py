"""The chat template and tokenization, as in the model's training.

It uses `tokenizers` and jinja2 directly: importing transformers would add a second to every start.
"""

import re
import uuid
from pathlib import Path

from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from mstar.config import ConfigError
from mstar.models.checkpoint import read_json
from mstar.models.cosmos3.captions import caption
from mstar.models.cosmos3.request import Cosmos3Request

# "give" is as the model saw it in training.
SYSTEM_PROMPT = "You are a helpful assistant who will generate {medium}s from a give prompt."
CONTROL_SYSTEM_PROMPT = (
    "You are a helpful assistant that generates images or videos following the user's instructions and "
    "control signals (edge maps, blur, depth, or segmentation)."
)
START_OF_GENERATION = "<|vision_start|>"


class PromptEncoder:
    """Threads may share one."""

    def __init__(self, folder: Path, default_use_system_prompt: bool) -> None:
        self._default_use_system_prompt = default_use_system_prompt
        config = read_json(folder / "tokenizer_config.json")
        try:
            self._tokenizer = _load_tokenizer(folder)
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()
            self._tokenizer.encode_special_tokens = True  # as plain text; the template's are looked up below
            added = self._tokenizer.get_added_tokens_decoder()
            self._special_ids = {token.content: number for number, token in added.items() if token.special}
            longest_first = sorted(self._special_ids, key=len, reverse=True)
            self._special = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
            self._named = {
                name: token["content"] if isinstance(token, dict) else token
                for name, token in {"eos_token": "<|endoftext|>", **config}.items()
                if name.endswith("_token") and token
            }
            self._ending = [self._id_of(self._named["eos_token"]), self._id_of(START_OF_GENERATION)]
            file = folder / "chat_template.jinja"
            source = file.read_text("utf-8") if file.is_file() else config["chat_template"]
            if isinstance(source, list):  # several, each with a name
                source = {each["name"]: each["template"] for each in source}["default"]
            self._template = ImmutableSandboxedEnvironment(
                trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
            ).from_string(source)
            self.encode(Cosmos3Request(), negative=False)
        except Exception as error:  # tokenizers raises the bare class
            raise ConfigError(
                f"checkpoint: cannot use the tokenizer in {folder}: {type(error).__name__}: {error}"
            ) from None

    def encode(self, request: Cosmos3Request, *, negative: bool) -> list[int]:
        # A marker breaks up special tokens in the user's text, so that only the template's are matched.
        marker = uuid.uuid4().hex
        text = caption(request, negative=negative)
        text = self._special.sub(lambda typed: typed[0][0] + marker + typed[0][1:], text)
        messages = [{"role": "user", "content": text}]
        use_system_prompt = request.use_system_prompt
        if self._default_use_system_prompt if use_system_prompt is None else use_system_prompt:
            system = CONTROL_SYSTEM_PROMPT if request.hints else SYSTEM_PROMPT.format(medium=request.medium)
            messages.insert(0, {"role": "system", "content": system})
        chat = self._template.render(
            messages=messages, add_generation_prompt=True, add_vision_id=False, **self._named
        )
        pieces = self._special.split(chat)
        plain = [piece.replace(marker, "") for piece in pieces[::2]]
        first, *rest = self._tokenizer.encode_batch(plain, add_special_tokens=False)  # it frees the GIL
        ids: list[int] = first.ids
        for special, following in zip(pieces[1::2], rest, strict=True):
            ids += [self._special_ids[special], *following.ids]
        return ids + self._ending

    def _id_of(self, token: str) -> int:
        number: int | None = self._tokenizer.token_to_id(token)
        if number is None:
            raise ValueError(f"it has no token {token}")
        return number


def _load_tokenizer(folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").is_file() or not (folder / "vocab.json").is_file():
        return Tokenizer.from_file(str(folder / "tokenizer.json"))
    from transformers import Qwen2Tokenizer  # for the older layout; unlike AutoTokenizer, it needs no torch

    tokenizer: Tokenizer = Qwen2Tokenizer.from_pretrained(folder).backend_tokenizer
    return tokenizer
