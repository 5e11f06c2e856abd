"""The text routes on SmolLM2's real weights, as the openai package uses them."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from test.support import llama
from test.support.server import MSTAR, Server
from test.support.transports import assert_server_transport

# The openai package marks its completions call as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Through torch.distributed, as on GPUs."""
    llama.smollm2_folder()
    with Server(
        "smollm2_tp2", tmp_path_factory.mktemp("smollm2"), "--set", "shared_memory=false", command=MSTAR
    ) as server:
        assert_server_transport(server, "torch")
        yield server


@pytest.fixture(scope="module")
def client(server):
    return llama.openai_client(server)


@pytest.fixture(scope="module")
def answer():
    """The prompt's tokens, the reply's tokens and the reply's text, from transformers."""
    model, tokenizer = llama.smollm2_reference()
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    tokens = llama.generate(model, prompt, 20)
    assert tokens[-1] == tokenizer.eos_token_id
    return prompt, tokens, tokenizer.decode(tokens, skip_special_tokens=True)


def chat(client, **fields):
    return client.chat.completions.create(
        **{"model": "any", "messages": QUESTION, "temperature": 0, **fields}
    )


def test_a_chat_equals_transformers(client, answer):
    prompt, tokens, text = answer
    reply = chat(client)
    assert "Paris" in text and reply.object == "chat.completion"
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (text, "stop")
    counts = reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens
    assert counts == (len(prompt), len(tokens), len(prompt) + len(tokens))


def test_the_bundled_config_as_it_is_gives_that_chat_through_shared_memory(tmp_path, answer):
    with Server("smollm2_tp2", tmp_path) as server:
        assert chat(llama.openai_client(server)).choices[0].message.content == answer[2]
        assert_server_transport(server, "shared_memory")


def test_a_streamed_chat_comes_in_pieces_and_ends_with_its_usage(client, answer):
    _, tokens, text = answer
    *chunks, usage = chat(client, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant" and len({chunk.id for chunk in chunks}) == 1
    assert "".join(choice.delta.content or "" for choice in choices) == text
    assert [choice.finish_reason for choice in choices] == [None] * len(tokens) + ["stop"]
    assert (usage.choices, usage.usage.completion_tokens) == ([], len(tokens))


def test_every_chunk_can_carry_the_usage_so_far(client, answer):
    chunks = chat(client, stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-1]) == (1, len(answer[1]))


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_limit_ends_the_reply(client, answer, name):
    reply = chat(client, **{name: 2})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 2)
    assert answer[2].startswith(reply.choices[0].message.content)


def test_a_stop_string_that_spans_tokens_is_never_streamed(client, answer):
    choices = [chunk.choices[0] for chunk in chat(client, stop=["tal of F"], stream=True)]
    assert (
        "".join(choice.delta.content or "" for choice in choices) == answer[2][: answer[2].index("tal of F")]
    )
    assert choices[-1].finish_reason == "stop"


def test_a_completion_equals_transformers_and_its_stream_splits_no_character(client):
    model, tokenizer = llama.smollm2_reference()
    prompt = "🦊🦊🦊🦊🦊"
    tokens = llama.generate(model, tokenizer.encode(prompt), 6)
    text = tokenizer.decode(tokens)
    assert "\ufffd" in tokenizer.decode(tokens[:1]) and "\ufffd" not in text
    fields = {"model": "any", "temperature": 0, "max_tokens": 6}
    assert (
        "".join(c.choices[0].text for c in client.completions.create(prompt=prompt, stream=True, **fields))
        == text
    )
    reply = client.completions.create(prompt=[tokenizer.encode(prompt)], **fields)
    assert (reply.object, reply.choices[0].text) == ("text_completion", text)


def test_a_seed_repeats_a_sample_alone_and_in_a_batch(client):
    def sample(**fields):
        fields = {
            "model": "any",
            "prompt": "Once",
            "max_tokens": 6,
            "temperature": 1.5,
            "top_p": 0.9,
            **fields,
        }
        return client.completions.create(**fields)

    first = sample(seed=1).choices[0].text
    with ThreadPoolExecutor(4) as threads:
        others = [{"seed": 1}, {"seed": 2}, {"top_p": 1e-6}, {"temperature": 0}]
        again, other, narrow, greedy = threads.map(lambda fields: sample(**fields).choices[0].text, others)
    assert first == again != other
    assert narrow == greedy != first
    unseeded = sample()
    assert sample(seed=unseeded.seed).choices[0].text == unseeded.choices[0].text


@pytest.mark.parametrize("streaming", [True, False])
def test_text_through_generate(server, answer, streaming):
    form = {"text": QUESTION[0]["content"], "model_kwargs": '{"temperature": 0}', "streaming": streaming}
    reply = server.http.post("/generate", data=form)
    outputs = list(map(json.loads, reply.iter_lines())) if streaming else reply.json()["outputs"]["text"]
    assert "".join(base64.b64decode(output["data"]).decode() for output in outputs) == answer[2]
    assert outputs[-1]["metadata"]["finish_reason"] == "stop"


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_gets_a_400_with_the_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"9000 tokens.* 8192") as caught:
        client.completions.create(model="any", prompt=" word" * 9000, stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("chat/completions", {}, "messages"),
        ("chat/completions", {"messages": QUESTION, "n": 2}, "n"),
        ("chat/completions", {"messages": QUESTION, "steam": True}, "steam"),
        ("chat/completions", {"messages": QUESTION, "stream": "yes"}, "stream"),
        ("chat/completions", {"messages": QUESTION, "stream_options": {"usage": True}}, "stream_options"),
        ("chat/completions", {"messages": QUESTION, "prompt": "both"}, "prompt"),
        ("completions", {}, "prompt"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": ["one", "two"]}, "prompt"),
        ("completions", {"prompt": [49152]}, "prompt"),
        ("completions", {"messages": QUESTION}, "messages"),
        ("images/generations", {"prompt": "a fox"}, "model"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_field(server, route, body, param):
    reply = server.http.post(f"/v1/{route}", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_the_http_process_has_no_torch_after_a_chat(server, client):
    def has_torch(pid):
        return any("libtorch" in mapping.path for mapping in psutil.Process(pid).memory_maps())

    chat(client, max_tokens=1)
    assert has_torch(server.pids()[0]) and not has_torch(server.process.pid)
    assert server.health()["generation"] == 0
