"""The request fields of OpenAI, Anthropic, vLLM, llama.cpp and LM Studio that are not our own.

A field that would change the reply is an alias of one of ours, or is refused by name. A dot reaches into an object.
The fields that constrain a reply are in `openai_constraints`.
"""

from collections.abc import Iterator, Mapping

from runtime_host.chat import RequestError

from .field_aliases import Options, disagreement, refuse, value_at
from .http import Json

ALIASES = {
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"),
    "n": ("n_cmpl",),
    "seed": ("random_seed",),
    "stop": ("stop_sequences",),
    "repetition_penalty": ("repeat_penalty",),
    "top_logprobs": ("n_probs",),
    "reasoning_effort": ("reasoning.effort",),
    "thinking_token_budget": (
        "thinking.budget_tokens",
        "reasoning.max_tokens",
        "reasoning_budget_tokens",
        "thinking_budget_tokens",
        "reasoning_budget",
        "thinking_budget",
    ),
}
"""Each of our names, with its other spellings."""
UNSET: Options = {
    **dict.fromkeys(("max_tokens", "n_predict", "num_predict"), (-1, -2)),
    **dict.fromkeys(("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens"), (-1,)),
    **dict.fromkeys(("reasoning_budget", "thinking_budget", "repeat_last_n", "t_max_predict_ms"), (-1,)),
    **dict.fromkeys(("thinking.budget_tokens", "reasoning.max_tokens"), (-1,)),
    **dict.fromkeys(("n_probs", "top_logprobs"), (0,)),
}
"""The numbers that mean the same as leaving a field out. `Request` knows those of `seed`."""
UNSUPPORTED: Options = {
    # OpenAI
    "modalities": (["text"],),
    "audio": (),
    "moderation": (),
    "web_search_options": (),
    "verbosity": ("medium",),
    "prompt_cache_options.prewarm": (False,),
    "reasoning.mode": ("standard",),
    # vLLM
    "chat_template": (),
    "documents": ([],),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "repetition_detection": ({},),
    "watermarking": (False,),
    "vllm_xargs": ({},),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
    "kv_transfer_params": ({},),
    "ec_transfer_params": ({},),
    "previous_input_messages": ([],),
    "prompt_logprobs": (),
    "logprob_token_ids": ([],),
    "enable_response_messages": (False,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_token_offsets": (False,),
    "return_prompt_text": (False,),
    "return_mm_kwargs": (False,),
    "return_weight_versions": (False,),
    # llama.cpp
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "lora": ([],),
    "reasoning_format": ("auto", "deepseek"),
    "reasoning_budget_start_tag": ("",),
    "reasoning_budget_end_tag": ("",),
    "reasoning_budget_end_tags": ([],),
    "post_sampling_probs": (False,),
    "return_tokens": (False,),
}
"""Options that would change the reply and cannot be honoured, each with its values that ask for nothing."""
THINKING_SWITCHES = ("think", "enable_thinking", "reasoning", "reasoning.enabled", "thinking", "thinking.type")
SWITCH_WORDS = {"on": True, "enabled": True, "adaptive": True, "off": False, "disabled": False, "auto": None}
TAKE_A_LEVEL = ("think", "reasoning")
"""The switches that take an effort too."""
TIERS = {"flex": "background", "priority": "interactive", "fast": "interactive"}
SAMPLERS = {
    "penalties": {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0},
    "temperature": {"temperature": 1},
    "top_k": {"top_k": 0},
    "top_p": {"top_p": 1},
    "min_p": {"min_p": 0},
}
"""llama.cpp's names for our samplers, in our order, each with the settings that switch it off."""
REFUSED_SAMPLERS = ("dry", "top_n_sigma", "typ_p", "typical_p", "tfs_z", "xtc", "adaptive_p")
"""Naming one asks for nothing, since UNSUPPORTED refuses the settings that switch it on."""
INFILL_MIN_P = 0.5
"""Stands in for llama.cpp's `infill` sampler, which keeps only the tokens that are about as likely as the best."""


def in_our_names(body: Json) -> tuple[Json, dict[str, str]]:
    """The body with our name for each field, and the caller's own name for those that it spelt otherwise."""
    refuse(body, UNSUPPORTED)
    if body.get("max_completion_tokens") is not None:
        body = body | {"max_tokens": None}  # OpenAI's newer name replaces its older one, which clients still send too.
    if isinstance(stop := body.get("stop"), str):
        body = body | {"stop": [stop]}
    fields = {name: value for name, value in body.items() if name not in UNSET or _given(body, name) is not None}
    sent: dict[str, str] = {}
    for name, spelling, value in _spellings(body):
        if fields.get(name) in (None, []):  # Clients send an empty list of stops beside the one that they fill.
            fields[name], sent[name] = value, spelling
        elif value not in (fields[name], []):
            raise disagreement(sent.get(name, name), spelling)
    if fields.get("best_of") not in (None, 1, fields.get("n")):
        refuse(fields, {"best_of": ()}, "Leave it out, or set it to n.")
    if fields.get("priority") is None:
        fields["priority"] = TIERS.get(str(body.get("service_tier")))
    return fields | _thinking_switch(fields, sent) | _sampler_chain(fields), sent


def _given(body: Json, path: str) -> object:
    value = value_at(body, path)
    return None if type(value) is int and value in UNSET.get(path, ()) else value


def _spellings(body: Json) -> Iterator[tuple[str, str, object]]:
    """Our name, the caller's name and the value, for each alias in the body."""
    for name, aliases in ALIASES.items():
        yield from ((name, alias, value) for alias in aliases if (value := _given(body, alias)) is not None)
    for alias in TAKE_A_LEVEL:
        if isinstance(level := body.get(alias), str) and level not in SWITCH_WORDS:
            yield "reasoning_effort", alias, level
    if (exclude := value_at(body, "reasoning.exclude")) is not None:
        yield "include_reasoning", "reasoning.exclude", not exclude if isinstance(exclude, bool) else exclude


def _thinking_switch(fields: Json, sent: Mapping[str, str]) -> Json:
    """Off is the effort "none". On with no effort is the template's `enable_thinking`, which leaves it its default."""
    switches: dict[str, bool] = {}
    for name in THINKING_SWITCHES:
        value = value_at(fields, name)
        value = SWITCH_WORDS.get(value, value) if isinstance(value, str) else value
        if isinstance(value, bool):
            switches[name] = value
        elif isinstance(value, dict) and name in ("reasoning", "thinking"):
            continue
        elif value is not None and not (isinstance(value, str) and name in TAKE_A_LEVEL):
            raise RequestError(f"Invalid {name}: it should switch thinking on or off.", name)
    if not switches:
        return {}
    effort, variables = fields.get("reasoning_effort"), fields.get("chat_template_kwargs") or {}
    if effort is not None:
        switches[sent.get("reasoning_effort", "reasoning_effort")] = effort != "none"
    if isinstance(enabled := value_at(fields, "chat_template_kwargs.enable_thinking"), bool):
        switches["chat_template_kwargs.enable_thinking"] = enabled
    first, on = next(iter(switches.items()))
    if other := next((name for name, value in switches.items() if value != on), None):
        raise disagreement(first, other)
    if not on:
        return {"reasoning_effort": "none"}
    if effort is None and isinstance(variables, dict):
        return {"chat_template_kwargs": variables | {"enable_thinking": True}}
    return {}


def _sampler_chain(fields: Json) -> Json:
    """llama.cpp runs only the samplers that `samplers` names, in that order. Our order is fixed."""
    if (chain := fields.get("samplers")) is None:
        return {}
    known = [*SAMPLERS, *REFUSED_SAMPLERS, "infill"]
    if not isinstance(chain, list) or not all(name in known for name in chain):
        raise RequestError(f"Invalid samplers: it should be a list of {', '.join(known)}.", "samplers")
    if "infill" in chain and "min_p" not in chain:
        chain, fields = [*chain, "min_p"], fields | {"min_p": INFILL_MIN_P}
    settings = {
        field: fields.get(field) if name in chain else off
        for name, switches in SAMPLERS.items()
        for field, off in switches.items()
    }
    order = [name for name in chain if any(settings[field] != off for field, off in SAMPLERS.get(name, {}).items())]
    # A temperature changes nothing for top_k, and a temperature of 0 takes the best token after any cut.
    if "temperature" in order and (settings["temperature"] == 0 or not {"top_p", "min_p"} & set(order)):
        order.remove("temperature")
    if order[:2] == ["top_k", "temperature"] or order[:3] == ["penalties", "top_k", "temperature"]:
        order.remove("top_k")
    if order != [name for name in SAMPLERS if name in order]:
        message = f"This server does not support this order of samplers. Use {', '.join(SAMPLERS)}, or leave it out."
        raise RequestError(message, "samplers", "unsupported_parameter")
    return settings
