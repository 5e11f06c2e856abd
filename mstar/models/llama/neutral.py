"""Fields of OpenAI's API and of other servers that are not served, and the values that ask for nothing."""

import json
from collections.abc import Sequence

from mstar.models import Refused

# Those that a checkpoint's generation_config.json may have too.
OF_TRANSFORMERS: dict[str, list[object]] = {
    "bad_words_ids": [[]],
    "begin_suppress_tokens": [[]],
    "constraints": [[]],
    "dola_layers": [False],
    "encoder_no_repeat_ngram_size": [0],
    "encoder_repetition_penalty": [1],
    "epsilon_cutoff": [0],
    "eta_cutoff": [0],
    "exponential_decay_length_penalty": [False],
    "force_words_ids": [[]],
    "forced_bos_token_id": [False],
    "forced_eos_token_id": [False],
    "guidance_scale": [1],
    "max_time": [False],
    "min_length": [0],
    "min_new_tokens": [0],
    "no_repeat_ngram_size": [0],
    "num_beams": [1],
    "num_return_sequences": [1],
    "penalty_alpha": [0],
    "sequence_bias": [[], {}],
    "suppress_tokens": [[]],
    "token_healing": [False],
    "top_h": [False],
    "typical_p": [1],
    "watermarking_config": [False],
}
NEUTRAL: dict[str, list[object]] = {
    **OF_TRANSFORMERS,
    # OpenAI's
    "audio": [],
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "functions": [[]],
    "logit_bias": [{}, []],
    "logprobs": [False],
    "modalities": [["text"], []],
    "moderation": [],
    "n": [1],
    "prediction": [],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}, {}],
    "service_tier": ["auto", "default"],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "tools": [[]],
    "top_logprobs": [0],
    "verbosity": ["medium"],
    "web_search_options": [],
    # Sampling in vLLM, SGLang, llama.cpp and transformers
    "allowed_token_ids": [[]],
    "bad_words": [[]],
    "do_sample": [True],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "early_stopping": [False],
    "length_penalty": [1],
    "logits_processors": [[]],
    "min_tokens": [0],
    "mirostat": [0],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "repeat_penalty": [1],
    "tfs_z": [1],
    "top_a": [0],
    "top_n_sigma": [-1, 0],
    "use_beam_search": [False],
    "xtc_probability": [0],
    # Their constrained decoding
    "grammar": [""],
    "guided_choice": [[]],
    "guided_grammar": [""],
    "guided_json": [""],
    "guided_regex": [""],
    "json_schema": [""],
    "regex": [""],
    "structured_outputs": [{}],
    # Their prompts and replies
    "add_generation_prompt": [True],
    "chat_template": [""],
    "continue_final_message": [False],
    "documents": [[]],
    "extra_body": [{}],
    "id_slot": [-1],
    "include_reasoning": [True],
    "include_stop_str_in_output": [False],
    "kv_transfer_params": [{}],
    "lora": [[]],
    "lora_path": [""],
    "mm_processor_kwargs": [{}],
    "no_stop_trim": [False],
    "prompt_logprobs": [False],
    "return_hidden_states": [False],
    "return_logprob": [False],
    "return_progress": [False],
    "return_text_in_logprobs": [False],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    "separate_reasoning": [False],
    "skip_special_tokens": [True],
    "thinking": [{"type": "disabled"}],
    "timings_per_token": [False],
    "top_logprobs_num": [0],
    "truncate_prompt_tokens": [],
    "vllm_xargs": [{}],
}
# llama.cpp's, which would narrow the repetition penalty. They may have any value while that is off.
OF_THE_PENALTY: dict[str, list[object]] = {"penalize_nl": [True], "repeat_last_n": [-1]}
# Accepted with any value, since they do not affect the output.
IGNORED = {
    "cache_prompt",
    "cache_salt",
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "spaces_between_special_tokens",  # replies have none
    "user",
    # Settings of a sampler that is off, since a request that turns it on is refused
    *("dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers", "dynatemp_exponent"),
    *("mirostat_eta", "mirostat_tau", "xtc_threshold"),
    *OF_THE_PENALTY,
}


def require_neutral(name: str, value: object, neutral: Sequence[object]) -> None:
    # False equals 0, but `logprobs: 0` asks for something and `logprobs: false` does not.
    if not any(value == each and isinstance(value, bool) == isinstance(each, bool) for each in neutral):
        other = "".join(f" or send {json.dumps(each)}" for each in neutral[:1])
        raise Refused(f"{name} is not served: leave it out{other}", name, code="unsupported_parameter")
