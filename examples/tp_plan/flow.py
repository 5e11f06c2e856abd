"""Greedy completions from a transformers checkpoint. This half imports no torch."""

import json
from pathlib import Path
from typing import ClassVar, NamedTuple

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from mstar.config import ConfigError
from mstar.models import Model, Output, Refused, Request, Session


class Job(NamedTuple):
    prompt: list[int]
    max_tokens: int


class Completer(Model[Job]):
    nodes: ClassVar = {"LLM": "examples.tp_plan.node:CausalLM"}

    def open(self, folder: Path | None) -> None:
        if folder is None:
            raise ConfigError("checkpoint: name a transformers model")
        shape = json.loads((folder / "config.json").read_text())
        heads = shape.get("num_key_value_heads") or shape["num_attention_heads"]
        for entry in self.config.node_groups:
            if entry.sp_size > 1 or entry.cfg_size > 1:
                raise ConfigError("node_groups: a TP plan makes no use of sp_size or cfg_size")
            if heads % entry.tp_size:  # the plan would cut through a head
                raise ConfigError(f"tp_size: {entry.tp_size} does not divide the {heads} key-value heads")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.context_length = shape["max_position_embeddings"]
        ends = shape.get("eos_token_id")
        self.ends = ends if isinstance(ends, list) else [ends]

    def accept(self, request: Request) -> Job:
        self.check_text(request.prompt, "prompt")
        prompt = self.tokenizer.encode(request.prompt).ids
        room = self.context_length - len(prompt)
        if not prompt or room < 1:
            raise Refused(f"send a prompt of 1 to {self.context_length - 1} tokens", "prompt")
        if unserved := sorted(request.params.keys() - {"raw", "temperature", "max_tokens"}):
            raise Refused(f"{unserved[0][:80]}: this model does not serve it, so leave it out")
        if request.params.get("temperature"):
            raise Refused("temperature: this model is greedy, so send 0 or leave it out", "temperature")
        max_tokens = request.params.get("max_tokens", min(16, room))
        if type(max_tokens) is not int or not 0 < max_tokens <= room:
            raise Refused(f"max_tokens: send a whole number from 1 to {room}", "max_tokens")
        return Job(prompt, max_tokens)

    def canary(self) -> Request:
        return Request("text", "a", {"max_tokens": 1})

    async def run(self, session: Session, job: Job) -> None:
        reply, stream = session.load_snapshot() or [], DecodeStream(job.prompt)
        for token in reply:  # their text has been sent
            stream.step(self.tokenizer, token)
        while len(reply) < job.max_tokens:
            token = await session.call("LLM", "next_token", tokens=job.prompt + reply)
            if token is None:
                raise Refused("the model's output is not finite; serve it in a wider dtype", status=500)
            if token in self.ends:
                break
            reply.append(token)
            if text := stream.step(self.tokenizer, token):
                session.emit(Output("text", text.encode()))
            await session.save_snapshot(reply, progress=len(reply) / job.max_tokens)
        summary = {
            "finish_reason": "length" if len(reply) == job.max_tokens else "stop",
            "prompt_tokens": len(job.prompt),
            "completion_tokens": len(reply),
        }
        session.emit(Output("text", b"", summary))
