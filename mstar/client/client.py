"""`MStarClient`."""

import base64
import io
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Literal, Self, overload

import httpx

from mstar.addresses import is_this_machine
from mstar.client import videos
from mstar.client.bodies import Uploads, form_parts, json_body
from mstar.client.errors import MStarError, TimedOut
from mstar.client.exchange import CONNECT_S, Exchange, Patience, TryAgain, read_json
from mstar.client.results import Chunk, FilePath, GenerateResult, ImageChunk, MediaFile, read_chunk
from mstar.client.retries import Effect
from mstar.client.streams import stream_chunks
from mstar.client.videos import Job, OnProgress
from mstar.files import whole_file

DEFAULT_URL = "http://127.0.0.1:8000"

Chunks = Generator[Chunk, None, None]
Names = str | Sequence[str] | None


class MStarClient:
    """A client for one server, which threads may share.

    `base_url` is by default `MSTAR_URL`, or else port 8000 of this machine.
    `timeout` is the seconds that a call may take with all its tries, or None for no limit. A stream or a job
    may take longer, as long as it gets further within each `timeout`. `retry_for` stops the retries sooner.
    `on_retry` gets each error that will be tried again, and may raise to give up.
    """

    def __init__(
        self,
        base_url: str | None = None,
        timeout: float | None = 600,
        api_key: str | None = None,
        *,
        retry_for: float | None = None,
        on_retry: Callable[[MStarError], object] | None = None,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout must be a positive number of seconds or None, not {timeout}")
        if retry_for is not None and not retry_for >= 0:
            raise ValueError(f"retry_for must be 0 or more seconds, not {retry_for}")
        if not (api_key := (api_key or "").strip()).isprintable():
            raise ValueError("the API key has a control character")
        url = _server_url((os.environ.get("MSTAR_URL") or DEFAULT_URL) if base_url is None else base_url)
        self.base_url = str(url)
        self._patience = Patience(timeout or math.inf, math.inf if retry_for is None else retry_for, on_retry)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)  # the server has the queue
        self._default_modality = "text"  # until the model refuses it
        self._http = httpx.Client(
            base_url=url,
            headers={b"Authorization": f"Bearer {api_key}".encode()} if api_key else {},
            limits=limits,
            # With a transport it ignores http_proxy. A proxy would see the key, and has its own loopback.
            transport=httpx.HTTPTransport(limits=limits) if is_this_machine(url.host) else None,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def health(self) -> bool:
        """Whether the server takes requests now. It asks once."""
        wait_s = min(self._patience.timeout_s, CONNECT_S)
        try:
            with self._exchange().reply(Effect.READS, "GET", "/health", wait_s) as reply:
                reply.read()
        except (MStarError, TryAgain):
            return False
        return True

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + self._patience.timeout_s
        while not self.health():
            if time.monotonic() > deadline:
                why = self.status()["reason"]
                raise TimedOut(f"waited {self._patience.timeout_s:g} s for the server to be healthy: {why}")
            time.sleep(videos.POLL_S)

    def status(self) -> dict[str, Any]:
        """Return the body of `/status`: the ranks, the replicas and the recent faults."""
        return self._exchange().request(Effect.READS, "GET", "/status", read_json)

    def schema(self) -> dict[str, Any]:
        """Return the model's request fields and their defaults, for each modality."""
        return self._exchange().request(Effect.READS, "GET", "/v1/schema", read_json)

    @overload
    def generate(self, text: str | None = None, *, stream: Literal[True], **fields: Any) -> Chunks: ...
    @overload
    def generate(
        self, text: str | None = None, *, stream: Literal[False] = False, **fields: Any
    ) -> GenerateResult: ...
    @overload
    def generate(
        self, text: str | None = None, *, stream: bool, **fields: Any
    ) -> GenerateResult | Chunks: ...

    def generate(
        self,
        text: str | None = None,
        *,
        images: Uploads = None,
        video: Uploads = None,
        audio: Uploads = None,
        output_modalities: Names = None,
        input_modalities: Names = None,
        stream: bool = False,
        request_id: str | None = None,
        model_kwargs: dict[str, Any] | None = None,
        **fields: Any,
    ) -> GenerateResult | Chunks:
        """Any model's outputs: by default text, or an image from a model that writes none.

        `fields` are the model's own. One whose name is taken here goes in `model_kwargs`.
        """
        exchange = self._exchange(request_id)
        texts = {
            "text": text,
            "input_modalities": _joined(input_modalities),
            "streaming": "true" if stream else "false",
            "request_id": request_id,
        }
        uploads = {"image": images, "video": video, "audio": audio}
        parts = form_parts(texts, uploads, (model_kwargs or {}) | fields)

        def ask_for(modalities: str) -> Iterator[Chunk]:
            body = {"files": [("output_modalities", (None, modalities.encode())), *parts]}
            if stream:
                return stream_chunks(exchange, body)
            return iter(exchange.request(Effect.GENERATES, "POST", "/generate", _read_outputs, **body))

        def chunks() -> Chunks:
            tried = self._default_modality
            try:
                yield from ask_for(_joined(output_modalities) or tried)
            except MStarError as error:
                if output_modalities or error.param != "output_modalities":
                    raise
                self._default_modality = "image" if tried == "text" else "text"
                yield from ask_for(self._default_modality)

        return chunks() if stream else GenerateResult(list(chunks()), exchange.request_id)

    def stream(self, text: str | None = None, **fields: Any) -> Chunks:
        """`generate`, a chunk at a time. Closing it cancels the work."""
        return self.generate(text, stream=True, **fields)

    @overload
    def chat(self, prompt: str | Sequence[Any], *, stream: Literal[True], **fields: Any) -> Chunks: ...
    @overload
    def chat(
        self, prompt: str | Sequence[Any], *, stream: Literal[False] = False, **fields: Any
    ) -> GenerateResult: ...

    def chat(
        self, prompt: str | Sequence[Any], *, stream: bool = False, **fields: Any
    ) -> GenerateResult | Chunks:
        """The reply to a user's message, or to a list of messages in OpenAI's form."""
        said: dict[str, Any] = {"text": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
        return self.generate(stream=stream, **{"output_modalities": "text", **fields, **said})

    def generate_image(self, prompt: str, **fields: Any) -> MediaFile:
        """A PNG file, or what `output_format` names."""
        first, *_ = self.generate_images(prompt, **{"n": 1, **fields})
        return MediaFile.of(first.data, first.metadata)

    def generate_images(
        self, prompt: str, *, request_id: str | None = None, **fields: Any
    ) -> list[ImageChunk]:
        """`n` images, each with its seed in `metadata`."""
        route, body = "/v1/images/generations", json_body(prompt, fields)
        return self._exchange(request_id).request(Effect.GENERATES, "POST", route, _read_images, **body)

    def generate_video(
        self,
        prompt: str,
        *,
        on_progress: OnProgress = None,
        request_id: str | None = None,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> MediaFile:
        """Runs a job, and gives its mp4. `on_progress` gets the job at each change. Ctrl-C cancels it."""
        if (mode := fields.get("action_mode")) in ("policy", "inverse_dynamics"):
            raise ValueError(f"generate_video would drop the actions of {mode}; call save_video or generate")
        exchange, file = self._exchange(request_id), io.BytesIO()
        job = videos.create(exchange, json_body(prompt, fields), idempotency_key)
        job = videos.fetch(exchange, job, file, on_progress)
        videos.discard(exchange, job["id"])
        return MediaFile.of(file.getvalue(), job)

    def save_video(
        self,
        prompt: str,
        path: FilePath,
        *,
        on_progress: OnProgress = None,
        request_id: str | None = None,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Job:
        """`generate_video` into a file. It gives the job, which has the seed and any actions."""
        exchange = self._exchange(request_id)
        with whole_file(path) as file:
            job = videos.create(exchange, json_body(prompt, fields), idempotency_key)
            job = videos.fetch(exchange, job, file, on_progress)
        videos.discard(exchange, job["id"])
        return job

    def create_video(
        self,
        prompt: str,
        *,
        request_id: str | None = None,
        idempotency_key: str | None = None,
        wait_for_room: bool = True,
        **fields: Any,
    ) -> Job:
        """Calls with the same `idempotency_key` and fields give one job. By default each has a new key."""
        exchange = Exchange(self._http, self._patience._replace(waits_for_room=wait_for_room), request_id)
        return videos.create(exchange, json_body(prompt, fields), idempotency_key)

    def check_video(self, prompt: str, **fields: Any) -> dict[str, Any]:
        """Raise what `create_video` would for these fields, or return a dict with their `settings`."""
        body = json_body(prompt, fields)
        return self._exchange().request(Effect.CREATES_JOB, "POST", "/v1/videos/check", read_json, **body)

    def get_video(self, job_id: str) -> Job:
        return videos.get(self._exchange(), job_id)

    def list_videos(self) -> Iterator[Job]:
        """Yield all of the server's jobs, the newest first."""
        return videos.list_all(self._exchange())

    def wait_for_video(self, job_id: str, *, on_progress: OnProgress = None) -> Job:
        """The completed job. It is left on the server, whatever happens."""
        return videos.wait(self._exchange(), job_id, on_progress)

    def download_video(self, job_id: str, path: FilePath) -> None:
        with whole_file(path) as file:
            videos.download(self._exchange(), job_id, file)

    def delete_video(self, job_id: str) -> None:
        """Cancels the job, or removes its result. One that is already gone is no error."""
        videos.delete(self._exchange(), job_id)

    def _exchange(self, request_id: str | None = None) -> Exchange:
        return Exchange(self._http, self._patience, request_id)


def _server_url(given: str) -> httpx.URL:
    """An address without a scheme will do, and so will the base URL of an OpenAI client."""
    try:
        url = httpx.URL((given if "://" in given else f"http://{given}").rstrip("/").removesuffix("/v1"))
    except httpx.InvalidURL as error:
        raise ValueError(f"cannot use the URL {given}: {error}") from None
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise ValueError(f"cannot use the URL {given}: give one such as http://127.0.0.1:8000")
    return url


def _joined(names: Names) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)


def _read_outputs(reply: httpx.Response) -> list[Chunk]:
    outputs = read_json(reply)["outputs"]
    return [read_chunk(modality, output) for modality in outputs for output in outputs[modality]]


def _read_images(reply: httpx.Response) -> list[ImageChunk]:
    pictures = read_json(reply)["data"]
    return [ImageChunk("image", base64.b64decode(each.pop("b64_json")), each) for each in pictures]
