"""What clients made for llama.cpp's server, vLLM and Ollama add to a request, on whichever route they send it."""

from typing import Any

NO_LIMIT = (-1, -2)  # as a number of new tokens

# These steer caches, memory, logs or speed, or ask for statistics.
HINTS = frozenset(
    {
        *("cache_prompt", "id_slot", "n_keep", "n_discard", "n_cache_reuse", "t_max_prompt_ms", "backend_sampling"),
        *("timings_per_token", "return_progress", "sse_ping_interval", "response_fields", "verbose"),
        *("keep_alive", "num_ctx", "request_id", "session_id", "stream_interval"),
        # These only tune a feature that is refused when it is switched on.
        *("dynatemp_exponent", "xtc_threshold", "mirostat_tau", "mirostat_eta", "adaptive_decay", "truncation_side"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    }
)

# Features that we lack, each with the values at which it asks for nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["dynatemp_range", "xtc_probability", "dry_multiplier", "mirostat", "n_probs", "n_indent"], (0,)),
    **dict.fromkeys(["typical_p", "tfs_z", "length_penalty"], (1,)),
    **dict.fromkeys(["use_beam_search", "return_tokens_as_token_ids", "return_prompt_text", "return_tokens"], (False,)),
    **dict.fromkeys(["bad_words", "lora", "options"], ([], {})),
    **dict.fromkeys(["allowed_token_ids", "chat_template", "documents", "prompt_logprobs"], ()),
    **dict.fromkeys(["truncate_prompt_tokens", "logprob_token_ids", "repetition_detection"], ()),
    "min_keep": (0, 1),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "t_max_predict_ms": (-1, 0),
    "repeat_last_n": (-1,),  # our penalty always counts the whole text
    "grammar": ("",),  # llama.cpp's is GBNF, and ours is Lark
    "reasoning_format": ("auto", "deepseek"),
    "post_sampling_probs": (False,),
    "include_reasoning": (True,),
    "spaces_between_special_tokens": (True,),
}

# The filters that llama.cpp's `samplers` can leave out: its names and letter for each, and the value that is off.
_FILTERS = {
    "top_k": (("top_k", "top-k", "k"), 0),
    "top_p": (("top_p", "top-p", "nucleus", "p"), 1.0),
    "min_p": (("min_p", "min-p", "m"), 0.0),
    "temperature": (("temperature", "temp", "t"), 1.0),
    "repetition_penalty": (("penalties", "e"), 1.0),
    "presence_penalty": (("penalties", "e"), 0.0),
    "frequency_penalty": (("penalties", "e"), 0.0),
}


def sampler_fields(samplers: str | list[str]) -> dict[str, float]:
    """The settings that stand for this chain. Its `infill` keeps little but the likeliest token, so that is greedy."""
    chain = set(samplers)
    fields = {field: off for field, (names, off) in _FILTERS.items() if chain.isdisjoint(names)}
    return fields if chain.isdisjoint(("infill", "i")) else fields | {"temperature": 0}
