"""A model whose requests say how it should misbehave. Its answer proves that every rank took part."""

import asyncio
import json

from mstar.models import Model, Output, Refused


def expected_answer(seed, steps, ranks):
    return sum((seed + index) * (rank + 1) for index in range(steps) for rank in ranks)


class Probe(Model):
    nodes = {"core": "test.support.probe_nodes:Core", "tail": "test.support.probe_nodes:Tail"}  # noqa: RUF012
    optional_nodes = frozenset({"tail"})
    modalities = frozenset({"text", "image", "video"})

    def accept(self, request):
        if request.prompt == "bad":
            raise Refused("that prompt is bad", "prompt")
        return request

    def cost(self, job):
        return job.params.get("cost", 1)

    async def run(self, session, job):
        params = dict(job.params)
        steps, total = params.get("steps", 1), 0
        if params.get("flow_raises"):
            raise KeyError("a bug in the flow")
        if params.get("awaits_cancelled"):
            future = asyncio.get_running_loop().create_future()
            future.cancel()
            await future
        for index in range(steps):
            method = "add_batch" if params.get("batched") else "add"
            total = await session.call("core", method, value=job.seed + index, index=index, params=params)
            session.report_progress((index + 1) / steps)
            if params.get("emit_each"):
                session.emit(Output("text", str(index).encode()))
        if "file_bytes" in params:
            file = await session.call("tail", "write", total=total["tensor"], params=params)
            session.emit(Output(job.modality, await session.fetch(file)))
        else:
            answer = {name: value for name, value in total.items() if name != "tensor"} | {
                "prompt": job.prompt
            }
            session.emit(Output(job.modality, json.dumps(answer).encode()))
