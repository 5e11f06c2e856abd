"""`Architecture`: a checkpoint's config.json and generation_config.json, parsed and checked."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from mstar.checkpoint.weight_files import TRANSFORMERS_STEM
from mstar.config import ConfigError
from mstar.mesh import HeadShare
from mstar.models.checkpoint import read_json
from mstar.models.llama.neutral import OF_TRANSFORMERS

CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
# transformers' values for keys that config.json leaves out, where the families differ.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
}
ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
# The keys of generation_config.json, and the request field that each is the default of.
GENERATION_FIELDS = {
    **{name: name for name in ("repetition_penalty", "temperature", "min_p", "top_k", "top_p")},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    **{name: name for name in OF_TRANSFORMERS},  # so that one which asks for something stops the start
}


class Rope(BaseModel):
    rope_type: str
    rope_theta: PositiveFloat
    factor: PositiveFloat = 1
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveInt = 1


class Architecture(BaseModel):
    """The fields keep config.json's names where it has one."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model_type: Literal["llama", "mistral", "qwen2", "qwen3"]
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    rope: Rope
    end_tokens: frozenset[int]
    request_defaults: dict[str, Any]
    transformers_weights: str | None = Field(None, pattern=r"^[^/]+\.safetensors(\.index\.json)?$")

    @classmethod
    def read(cls, folder: Path) -> "Architecture":
        given = read_json(folder / "config.json")
        stored = _without_nulls(DEFAULTS.get(str(given.get("model_type")), {}) | given)
        file = folder / "generation_config.json"
        generation = _without_nulls(read_json(file)) if file.is_file() else {}
        ends = generation.get("eos_token_id", stored.get("eos_token_id", []))
        defaults = {field: generation[key] for key, field in GENERATION_FIELDS.items() if key in generation}
        if generation.get("do_sample") is False:
            defaults["temperature"] = 0
        try:
            if unserved := next(_unserved(stored), None):
                raise ConfigError(f"checkpoint: {unserved}")
            ends = ends if isinstance(ends, list) else [ends]
            return cls.model_validate(
                {**_with_defaults(stored), "end_tokens": ends, "request_defaults": defaults}
            )
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
            raise ConfigError(f"checkpoint: config.json: {'; '.join(faults)}") from None
        except (TypeError, AttributeError) as error:
            raise ConfigError(f"checkpoint: config.json has a value of the wrong type: {error}") from None

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        HeadShare.whole(self.num_attention_heads, self.num_key_value_heads)
        return self

    @property
    def heads(self) -> HeadShare:
        return HeadShare.whole(self.num_attention_heads, self.num_key_value_heads)

    @property
    def weights_stem(self) -> str:
        return self.transformers_weights or TRANSFORMERS_STEM

    @property
    def has_qk_norm(self) -> bool:
        return self.model_type == "qwen3"


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _rope(stored: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 wrote rope_theta and rope_scaling, and 5 writes rope_parameters."""
    given = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": stored.get("rope_theta", 10000),
        "partial_rotary_factor": stored.get("partial_rotary_factor", 1),
        **_without_nulls(given),
    }


def _unserved(stored: dict[str, Any]) -> Iterator[str]:
    """Yield a message for each unsupported feature that would give wrong output if it were ignored."""
    family, classes = stored.get("model_type"), stored.get("architectures") or []
    if family not in CLASSES or classes not in ([], [CLASSES[family]]):
        yield (
            f"the architecture {', '.join(classes) or 'of this checkpoint'} (model_type {family}) is not "
            f"served; llama runs {', '.join(CLASSES.values())}"
        )
    if "quantization_config" in stored:
        method = stored["quantization_config"].get("quant_method", "quantised")
        yield f"quantization_config: {method} weights are not served, so use the bfloat16 checkpoint"
    if stored.get("hidden_act", "silu") not in ("silu", "swish"):
        yield f"hidden_act {stored['hidden_act']} is not served, only silu"

    rope = _rope(stored)
    if rope["rope_type"] not in ROPE_FIELDS:
        yield f"the RoPE scaling {rope['rope_type']} is not served, only {', '.join(ROPE_FIELDS)}"
    elif missing := [field for field in ROPE_FIELDS[rope["rope_type"]] if field not in rope]:
        yield f"the RoPE scaling {rope['rope_type']} lacks {', '.join(missing)}"
    if any(isinstance(value, dict) for value in rope.values()):
        yield "rope_parameters for each layer type are not served"
    if rope["partial_rotary_factor"] != 1:
        yield f"partial_rotary_factor {rope['partial_rotary_factor']} is not served, only 1"

    for variant in ("rope_interleaved", "attention_chunk_size", "dual_chunk_attention_config"):
        if stored.get(variant):
            yield f"{variant} is not served"
    if stored.get("is_causal") is False:
        yield "is_causal false is not served, only causal attention"
    if other := set(stored.get("layer_types", ())) - {"full_attention"}:
        yield f"layer_types {', '.join(sorted(other))} is not served, only full_attention"
    # Qwen checkpoints state a window whether they use it or not.
    context = stored.get("max_position_embeddings", math.inf)
    if family in ("llama", "mistral") and (window := stored.get("sliding_window", context)) < context:
        yield (
            f"sliding_window {window} is not served, only full attention; to serve contexts that fit in the "
            f"window, set max_position_embeddings to {window} in config.json"
        )
    first_window = stored.get("max_window_layers", 28)
    if stored.get("use_sliding_window") and first_window < stored.get("num_hidden_layers", 0):
        yield "use_sliding_window is not served, only full attention"


def _with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    family, heads = stored["model_type"], stored.get("num_attention_heads") or 1
    bias = family in ("llama", "qwen3") and stored.get("attention_bias", False)
    return {
        "num_key_value_heads": heads,
        "head_dim": stored.get("hidden_size", heads) // heads,
        "max_position_embeddings": DEFAULTS[family]["max_position_embeddings"],
        **stored,
        "qkv_bias": family == "qwen2" or bias,
        "output_bias": bias,
        "mlp_bias": family == "llama" and stored.get("mlp_bias", False),
        "rope": _rope(stored),
    }
