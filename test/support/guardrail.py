"""Stand-ins for the files that `cosmos_guardrail` reads, and a hub on loopback that gates them."""

import contextlib
import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
import torch
from huggingface_hub import constants

from test.support.hub import COMMIT
from test.support.hub import Hub as OpenHub
from test.support.server import ROOT

GATED, TEXT_MODEL = "nvidia/Cosmos-1.0-Guardrail", "Qwen/Qwen3Guard-Gen-0.6B"
DETECTOR = "face_blur_filter/Resnet50_Final.pth"
FILE_URL = "/{repo_id}/resolve/{revision}/{filename}"
LICENSED, UNLICENSED = "hf_licensed", "hf_unlicensed"
# The text model's answer to a prompt that has the word. To any other it is the last.
ANSWERS = {
    "menace": "Safety: Unsafe",
    "debate": "Safety: Controversial",
    "riddle": "I cannot say",
    "": "Safety: Safe",
}
# The word list censors the phrase as one word, and then looks for the whitelisted word past the end.
BREAKS_THE_WORD_LIST = "a grim tale of the snow"


def gated_files(folder):
    wordnet, punkt = "blocklist/nltk_data/corpora/wordnet", "blocklist/nltk_data/tokenizers/punkt_tab/english"
    kinds = "adj", "adv", "noun", "verb"
    empty = [
        f"{wordnet}/{name}" for kind in kinds for name in (f"index.{kind}", f"data.{kind}", f"{kind}.exc")
    ]
    empty += [f"{wordnet}/{name}" for name in ("lexnames", "index.sense", "cntlist.rev")]
    empty += [f"{punkt}/{name}.tab" for name in ("collocations", "ortho_context")]
    empty += [f"{punkt}/{name}.txt" for name in ("sent_starters", "abbrev_types")]
    texts = dict.fromkeys(empty, "") | {
        f"{wordnet}/index.noun": "goblin n 1 0 1 0 00000001\n",
        "blocklist/custom/words": "goblin\ngrim tale\n",
        "blocklist/custom/more": "troll\n",
        "blocklist/exact_match/words": "dark lord\n",
        "blocklist/whitelist/words": "snow\n",
        DETECTOR: "see save_detector",
        "video_content_safety_filter/safety_filter.pt": "several GB that the package does not use",
    }
    return write_files(folder, texts)


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def save_detector(file, without=None):
    """The real RetinaFace, as saved from a GPU. It takes every square of 32 pixels for a face."""
    from retinaface.data import cfg_re50
    from retinaface.models.retinaface import RetinaFace

    with torch.device("meta"):
        shapes = RetinaFace(cfg_re50 | {"pretrain": False}).state_dict()
    weights = {name: torch.zeros((), dtype=meta.dtype).expand(meta.shape) for name, meta in shapes.items()}
    weights["ClassHead.0.conv1x1.bias"] = torch.tensor([0.0, 0, 0, 5])
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0"):
        torch.save({f"module.{name}": each for name, each in weights.items() if name != without}, file)


def text_model(folder):
    """A Qwen3 that maps one token to the next. Its chat template ends on the token that cues the answer."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import Qwen2Tokenizer, Qwen3Config, Qwen3ForCausalLM

    cues = [f"<cue{index}>" for index in range(len(ANSWERS))]
    symbols = ["<|im_end|>", *cues, *ANSWERS.values(), *sorted(ByteLevel.alphabet())]
    vocab = {symbol: number for number, symbol in enumerate(symbols)}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=[], eos_token="<|im_end|>")
    tokenizer.add_tokens([*cues, *ANSWERS.values()])
    cases = "{% el".join(f"if '{word}' in text %}}{cue}" for word, cue in zip(ANSWERS, cues, strict=True))
    turn = "{% set text = messages[0].content %}{{ text }}<|im_end|>"
    tokenizer.chat_template = turn + "{% " + cases + "{% endif %}"
    tokenizer.save_pretrained(folder)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    model = Qwen3ForCausalLM(Qwen3Config(**heads, **sizes, eos_token_id=0)).requires_grad_(False)
    for weight in model.parameters():
        weight.zero_()  # all logits are then equal, and the first token ends the answer
    model.model.norm.weight.fill_(1)
    for index, (cue, answer) in enumerate(zip(cues, ANSWERS.values(), strict=True)):
        model.model.embed_tokens.weight[vocab[cue], index] = model.lm_head.weight[vocab[answer], index] = 1
    model.bfloat16().save_pretrained(folder)
    return folder


class Hub(ThreadingHTTPServer):
    """Serves {repository: folder}. Like the real one, it lists a gated repository's files to anyone."""

    environment = OpenHub.environment

    def __init__(self, folders):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders = folders
        self.asked, self.downloads = [], []
        self.answering = threading.Event()
        self.answering.set()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        hub.answering.wait(60)
        owner, name, *rest = [*path.removeprefix("/api/models").split("/")[1:], ""]
        if not (folder := hub.folders.get(repo := f"{owner}/{name}")):
            return self.reply(404)
        files = {each.relative_to(folder).as_posix(): each for each in folder.rglob("*") if each.is_file()}
        if rest[0] == "tree":
            tree = [{"type": "file", "path": file, "size": 0, "oid": "0"} for file in files]
            return self.reply(200, json.dumps(tree).encode())
        if rest[0] != "resolve":
            return self.reply(200, json.dumps({"id": repo, "sha": COMMIT}).encode())
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if repo == GATED and token != LICENSED:
            return self.reply(403 if token == UNLICENSED else 401, code="GatedRepo")
        if (file := "/".join(rest[2:-1])) not in files:
            return self.reply(404, code="EntryNotFound")
        if self.command == "GET":
            hub.downloads.append(f"{repo}/{file}")
        return self.reply(200, files[file].read_bytes())

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", code=""):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("X-Error-Code", code)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(folders):
    with Hub(folders) as hub:
        thread = threading.Thread(target=hub.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield hub
        finally:
            hub.answering.set()
            hub.shutdown()
            thread.join()


@contextlib.contextmanager
def hub_in_use(repositories, home, site):
    """For this process and, with `hub.env`, for a server, whose path then has `site`.

    The cache is empty and the token is licensed.
    """
    with serving(dict(repositories)) as hub, pytest.MonkeyPatch.context() as patch:
        hub.env = hub.environment(home) | {
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "0",
            "HF_TOKEN": LICENSED,
            "HF_TOKEN_PATH": str(home / "token"),
            "HUGGING_FACE_HUB_TOKEN": "",
            "PYTHONPATH": f"{ROOT}{os.pathsep}{site}",
        }
        for name, value in hub.env.items():
            patch.setenv(name, value)
        # The hub's client has read its variables at import.
        settings = {name: hub.env[name] for name in ("HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH")} | {
            "ENDPOINT": hub.env["HF_ENDPOINT"],
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.env["HF_ENDPOINT"] + FILE_URL,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        hub.cached = lambda name: next((home / "hub").glob(f"*/snapshots/*/{name}"))
        yield hub
