"""Tiny random text checkpoints, SmolLM2, and what transformers generates from them."""

import contextlib
import functools
import json
import os
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' and not loop.first %}{{ raise_exception('system is late') }}{% endif %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    "{% if enable_thinking is false %}no thinking{% endif %}"
)
END = 257
# Nothing here divides by 2 and 3 both, and the vocabulary is larger than the tokenizer's, as Qwen's is.
SHAPE = {
    "vocab_size": 263,
    "hidden_size": 48,
    "intermediate_size": 67,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": END,
}


def save_tokenizer(folder, template=TEMPLATE):
    """A token for each byte, so that every character beyond ASCII spans several."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: token for token, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template
    )
    wrapped.save_pretrained(folder)
    return wrapped


def save_checkpoint(folder, family, max_shard_size="1GB", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**SHAPE, **changes}))
    # Biases start as 0 and norms as 1, which would hide their loss.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1 if "norm" in name else 0, 0.2)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return model.eval()


@functools.cache
def _fetch_smollm2():
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"]))
    except Exception as error:
        return error


def smollm2_folder():
    """Without the weights the test skips, or fails if CI is set, where a skip would go unseen."""
    if isinstance(found := _fetch_smollm2(), Exception):
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up(f"the hub did not give {SMOLLM2}: {found}")
    return found


@functools.cache
def smollm2_reference():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = smollm2_folder()
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), AutoTokenizer.from_pretrained(
        folder
    )


def generate(model, prompt, max_tokens, **options):
    """transformers' greedy tokens after `prompt`."""
    import torch

    tokens, threads = torch.tensor([prompt]), torch.get_num_threads()
    torch.set_num_threads(1)  # threads that spin for each other crawl on a loaded machine
    try:
        output = model.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            max_new_tokens=max_tokens,
            do_sample=False,
            **options,
        )
    finally:
        torch.set_num_threads(threads)
    return output[0, len(prompt) :].tolist()


def openai_client(server):
    import openai

    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=120, http_client=http
    )


@contextlib.contextmanager
def unread_request(server, body):
    """Ask for a completion, and hang up at the end of the block."""
    with contextlib.closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body))
        yield
