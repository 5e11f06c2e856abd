"""Llama in the HTTP process: validates a request, then drives chunked prefill and decode."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from mstar.config import ConfigError, DeploymentConfig
from mstar.models import Output, Refused, Request, Session, WeightSet
from mstar.models.budget import Budget
from mstar.models.checkpoint import INDEXES, TOKENIZER_FILES, read_json
from mstar.models.llama.architecture import Architecture
from mstar.models.llama.detokenizer import Detokenizer
from mstar.models.llama.memory import LlamaMemory
from mstar.models.llama.options import Options
from mstar.models.llama.params import (
    DESCRIPTIONS,
    NO_LIMIT,
    PROMPT_FIELDS,
    REPLY_LIMITS,
    SAMPLING_FIELDS,
    Params,
)
from mstar.models.llama.tokenizer import Tokenizer
from mstar.models.measuring.model import MeasuredModel

# Default max_tokens. Not the rest of the context, since a request reserves KV cache for all of it.
CHAT_REPLY_TOKENS = 2048
RAW_REPLY_TOKENS = 16  # OpenAI's default

REPLAYED_AT_ONCE = 256  # tokens of a resumed reply, between which the event loop gets a turn


@dataclass(frozen=True)
class TextJob:
    prompt: list[int]
    max_tokens: int
    is_chat: bool
    params: Params
    seed: int

    @property
    def capacity(self) -> int:
        return len(self.prompt) + self.max_tokens


class Llama(MeasuredModel[TextJob, Architecture]):
    nodes: ClassVar = {"LLM": "mstar.models.llama.node:LLM"}
    default_checkpoint = "HuggingFaceTB/SmolLM2-135M-Instruct"
    small_files = ("config.json", "generation_config.json", INDEXES, *TOKENIZER_FILES)
    probes = "mstar.models.llama.node:probe"
    transformer_node = "LLM"
    weight_options = frozenset({"adapters", "quantization"})  # offloaded, each token would copy all weights

    def __init__(self, config: DeploymentConfig) -> None:
        super().__init__(config)
        if any(entry.cfg_size > 1 for entry in config.node_groups):
            raise ConfigError("cfg_size: a text model has no guidance, so its halves would do the same work")
        self.options = Options.of(config.model_kwargs)
        self.options.check_unused(config, self.default_checkpoint)
        self.budgets: dict[int, Budget] = defaultdict(lambda: Budget(self.options.kv_cache_tokens))
        # The conductor applies the seed.
        self._own_defaults = {
            name: value for name, value in config.request_defaults.items() if name != "seed"
        }
        try:
            Params.parse(self._own_defaults)
        except Refused as error:
            raise ConfigError(f"request_defaults: {error.message}") from None

    @classmethod
    def serves(cls, folder: Path) -> bool:
        """Any model of transformers' counts, so that `open` says what is wrong with one of another kind."""
        return (file := folder / "config.json").exists() and "model_type" in read_json(file)

    def notices(self) -> list[str]:
        unused = ", ".join(self.options.unused)
        return [f"model_kwargs: llama makes no use of {unused}"] if unused else []

    def read_architecture(self, folder: Path) -> Architecture:
        return Architecture.read(folder)

    def measured_kwargs(self) -> dict[str, Any]:
        return {"prefill_tokens": self.options.prefill_tokens}

    def weight_sets(self, folder: Path) -> Mapping[str, Sequence[WeightSet]]:
        return {"LLM": [WeightSet("", Architecture.read(folder).weights_stem)]}

    def open(self, folder: Path | None) -> None:
        assert folder
        super().open(folder)
        self.tokenizer = Tokenizer(folder, self.architecture.model_type)
        self.default_params = self._default_params(self.architecture)
        self.defaults = self.default_params.model_dump(exclude_unset=True, exclude=set(REPLY_LIMITS))
        try:
            self._check_tokens(self.default_params.stop_token_ids, "stop_token_ids")
        except Refused as error:
            raise ConfigError(f"request_defaults.stop_token_ids: {error.message}") from None

    def _default_params(self, architecture: Architecture) -> Params:
        try:
            return Params.parse(_laid_over(architecture.request_defaults, self._own_defaults))
        except Refused as error:
            raise ConfigError(
                f"checkpoint: generation_config.json: {error.message}; "
                f"mend it there, or replace it with request_defaults.{error.param}"
            ) from None

    def inherit(self, previous: Self) -> None:
        self.budgets = previous.budgets

    def memory_model(self) -> LlamaMemory | None:
        if not self.profile:
            return None
        reply = self._default_params(self.architecture).reply_limit or CHAT_REPLY_TOKENS
        return LlamaMemory(self.architecture, self.options, self.profile, reply)

    def accept(self, request: Request) -> TextJob:
        if request.files:
            raise Refused("llama takes only text, and no files", "files")
        has_prompt = request.prompt or request.params.keys() & PROMPT_FIELDS
        replaced = dict.fromkeys(PROMPT_FIELDS if has_prompt else ())
        params = Params.parse(_laid_over(self.defaults | replaced, request.params))
        self._check_tokens(params.stop_token_ids, "stop_token_ids")
        prompt, is_chat = self._encode(request.prompt, params)
        return TextJob(prompt, self._reply_limit(len(prompt), params, is_chat), is_chat, params, request.seed)

    def cost(self, job: TextJob) -> float:
        return job.capacity

    def kv_cache_use(self, replica: int) -> float:
        return 1 - self.budgets[replica].free / self.options.kv_cache_tokens

    def request_fields(self, modality: str) -> Mapping[str, Any]:
        schemas = Params.model_json_schema()["properties"]
        return {name: schemas[name] | {"description": text} for name, text in DESCRIPTIONS.items()}

    def field_defaults(self, modality: str) -> Mapping[str, Any]:
        params = self.default_params if hasattr(self, "defaults") else Params.parse({})  # until `open`
        return params.model_dump(include=set(DESCRIPTIONS), exclude_none=True)

    def canary(self) -> Request:
        """Ask for one prefill and, if the KV budget allows, one decode, whatever the defaults say."""
        params = {
            "prompt_token_ids": [0],
            "max_tokens": 2 if self.options.kv_cache_tokens > 2 else 1,
            "temperature": 0,
            "stop": [],
            "stop_token_ids": [],
            "ignore_eos": True,
        }
        return Request("text", "", params)

    async def run(self, session: Session, job: TextJob) -> None:
        params, draws = job.params, random.Random(job.seed)
        sampling_params = params.model_dump(include=SAMPLING_FIELDS)
        ends, specials = self._end_tokens(job), self.tokenizer.special_tokens_in(params.stop)
        context = () if job.is_chat else job.prompt
        detokenizer = Detokenizer(self.tokenizer.decode, params.stop, context, specials)
        reply: list[int] = session.load_snapshot() or []
        for count, earlier in enumerate(reply, start=1):  # their text has been sent
            detokenizer.add(earlier)
            draws.random()
            if count % REPLAYED_AT_ONCE == 0:
                await asyncio.sleep(0)
        async with self.budgets[session.replica("LLM")].reserve(job.capacity):
            sampling = {**sampling_params, "draw": draws.random()}
            token = await self._prefill(session, job.prompt + reply, job.capacity, sampling)
            for count in range(len(reply) + 1, job.max_tokens + 1):
                if token is None:
                    raise Refused("the model's output is not finite; serve it in a wider dtype", status=500)
                if token in ends:
                    break
                if text := detokenizer.add(token):
                    usage = {"prompt_tokens": len(job.prompt), "completion_tokens": count}
                    session.emit(Output("text", text.encode(), usage))
                if detokenizer.stopped or count == job.max_tokens:
                    break
                reply.append(token)
                await session.save_snapshot(reply, count / job.max_tokens)
                sampling = {**sampling_params, "draw": draws.random()}
                token = await session.call("LLM", "decode", token=token, sampling=sampling)
        rest = detokenizer.finish()
        summary = {
            "finish_reason": "stop" if detokenizer.stopped or token in ends else "length",
            "prompt_tokens": len(job.prompt),
            "completion_tokens": count,
            "seed": job.seed,
        }
        session.emit(Output("text", rest.encode(), summary))

    def _end_tokens(self, job: TextJob) -> set[int]:
        ends = set(job.params.stop_token_ids)
        if not job.params.ignore_eos:
            ends |= self.architecture.end_tokens
            if job.is_chat:  # a fine-tune's configs often keep the end token of its base model
                ends |= self.tokenizer.turn_ends
        return ends

    async def _prefill(
        self, session: Session, tokens: list[int], capacity: int, sampling: dict[str, float]
    ) -> int | None:
        size, token = self.options.prefill_tokens, None
        for start in range(0, len(tokens), size):
            token = await session.call(
                "LLM",
                "prefill",
                tokens=tokens[start : start + size],
                capacity=capacity,
                sampling=sampling if start + size >= len(tokens) else None,
            )
        return token

    def _encode(self, text: str, params: Params) -> tuple[list[int], bool]:
        """Return the prompt's tokens, and whether they went through the chat template."""
        if sum(map(bool, (text, params.messages, params.prompt_token_ids))) > 1:
            raise Refused("send only one of a prompt, messages and prompt_token_ids", "prompt")
        messages = [message.for_template() for message in params.messages or []]
        param = "messages" if messages else "prompt"
        self.check_text(
            text + "".join(value for m in messages for key, value in m.items() if key != "role"), param
        )
        if text and not params.raw and self.tokenizer.has_template:
            messages = [{"role": "user", "content": text}]
        if messages:
            tokens = self.tokenizer.encode_chat(messages, params.template_variables)
        else:
            tokens = params.prompt_token_ids or self.tokenizer.encode(text)
        if not tokens:
            raise Refused("the prompt is empty", param)
        self._check_tokens(tokens, param)
        return tokens, bool(messages)

    def _check_tokens(self, tokens: Sequence[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.architecture.vocab_size:
                raise Refused(
                    f"token {token} is not in the vocabulary of {self.architecture.vocab_size}", param
                )

    def _reply_limit(self, prompt: int, params: Params, is_chat: bool) -> int:
        """A limit that the client set must fit, and a default one shrinks to fit."""
        param = "messages" if params.messages else "prompt"
        room, bound = min(
            (self.architecture.max_position_embeddings, "the model's context"),
            (self.options.kv_cache_tokens, "the KV budget (model_kwargs.kv_cache_tokens)"),
        )
        if prompt >= room:
            raise _too_long(f"the prompt has {prompt} tokens, but {bound} is {room}, reply included", param)
        if prompt > self.config.max_seq_len:
            raise _too_long(
                f"the prompt has {prompt} tokens, but max_seq_len is {self.config.max_seq_len}", param
            )
        if (limit := params.reply_limit) is None or limit == NO_LIMIT:
            usual = CHAT_REPLY_TOKENS if is_chat else RAW_REPLY_TOKENS
            return min(room - prompt, limit or self.default_params.reply_limit or usual)
        if prompt + limit > room:
            name = next(name for name in REPLY_LIMITS if getattr(params, name))
            raise _too_long(
                f"{prompt} prompt tokens and {name} {limit} make {prompt + limit}, but {bound} is {room}",
                name,
            )
        return limit


def _laid_over(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A given field also replaces the defaults that go by its other names."""
    replaced = set(REPLY_LIMITS) if any(given.get(name) for name in REPLY_LIMITS) else set()
    if given.get("repeat_penalty"):  # llama.cpp's name, which is taken only to turn the penalty off
        replaced.add("repetition_penalty")
    if given.get("do_sample") and defaults.get("temperature") == 0:
        replaced.add("temperature")
    return {**{name: value for name, value in defaults.items() if name not in replaced}, **given}


def _too_long(message: str, param: str) -> Refused:
    return Refused(message, param, code="context_length_exceeded")
