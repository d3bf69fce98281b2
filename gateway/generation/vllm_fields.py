"""The request fields of vLLM and SGLang that change a reply. Each works, or is refused."""

from typing import Annotated, Any

from pydantic import AliasChoices, Field

from gateway.generation.truncation import TruncatedBody
from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.errors import invalid
from protocol.messages import Feature
from protocol.tasks import SpecialTokenMode, TokenRules
from protocol.tokens import pack

_ADVICE = {
    "use_beam_search": "ask for n choices with logprobs",
    "prompt_logprobs": "set echo and logprobs on /v1/completions",
    "logprob_token_ids": "use top_logprobs",
    "prompt_embeds input_ids": "send text, or token ids as the prompt of /v1/completions",
    "chat_template": "the server's --chat-template sets it",
    "logits_processors custom_logit_processor": "use logit_bias, bad_words or a grammar",
    "stop_regex": "use stop",
    "repetition_detection": "use dry_multiplier or max_tokens",
    "lora_path": "use lora",
    "session_params": "send the whole conversation",
    "return_token_ids return_prompt_token_ids return_tokens_as_token_ids return_token_offsets"
    " return_input_ids_in_sglext return_output_ids_in_sglext": "use /tokenize, or return_tokens"
    " on /completion",
    "return_prompt_text": "use /apply-template",
    "mm_processor_kwargs media_io_kwargs images_config video_config max_dynamic_patch"
    " min_dynamic_patch use_audio_in_video": "the server's --image-max-tokens sizes images",
    "return_hidden_states return_routed_experts return_sampling_mask watermark watermarking"
    " vllm_xargs doc_split_options": "leave it out",
}
_REFUSED = {name: advice for names, advice in _ADVICE.items() for name in names.split()}
_RULE_FIELDS = {
    *("stop_token_ids", "allowed_token_ids", "bad_words"),
    *("min_tokens", "include_stop_str_in_output"),
}

_Word = Annotated[str, Field(max_length=limits.STOP_CHARACTERS)]


class VllmFields(TruncatedBody):
    """A body with the fields of vLLM and SGLang that are supported."""

    stop_token_ids: list[int] = Field(default_factory=list, max_length=limits.STOPS)
    allowed_token_ids: list[int] | None = Field(None, min_length=1, max_length=limits.BIASES)
    bad_words: list[_Word] = Field(default_factory=list, max_length=limits.BAD_WORDS)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    include_stop_str_in_output: bool = Field(
        False, validation_alias=AliasChoices("include_stop_str_in_output", "no_stop_trim")
    )
    skip_special_tokens: bool = True
    extra_key: str = Field("", max_length=256, description="SGLang's; it is part of cache_salt")


def refuse_unsupported(data: dict[str, Any]) -> None:
    """Raise a 400 for a field that would change the reply on those servers, and cannot here."""
    for name in _REFUSED.keys() & data.keys():
        asks_for_scores = name == "prompt_logprobs" and type(data[name]) is int
        if data[name] or asks_for_scores:
            raise invalid(name, f"it is not supported; {_REFUSED[name]}")


async def token_rules(body: VllmFields, n_predict: int, use: ModelUse) -> TokenRules | None:
    """Return the rules on tokens that the worker must follow, if the request has any."""
    size = use.served.info.vocabulary.size
    for field in ("stop_token_ids", "allowed_token_ids"):
        if outside := [id for id in getattr(body, field) or () if not 0 <= id < size]:
            raise invalid(field, f"the token id {outside[0]} is outside the vocabulary of {size}")
    if 0 <= n_predict < body.min_tokens:
        raise invalid("min_tokens", f"it must be at most the reply's limit of {n_predict} tokens")

    words = [word.lstrip() for word in body.bad_words if word.strip()]
    variants = [[space + word] for word in words for space in ("", " ")]
    banned = await use.tokenize(variants, special_tokens=SpecialTokenMode.PARSED) if words else []
    rules = TokenRules(
        stop_tokens=pack(body.stop_token_ids),
        allowed=pack(body.allowed_token_ids or []),
        banned_words=tuple(dict.fromkeys(banned)),
        min_tokens=body.min_tokens,
        keeps_stop=body.include_stop_str_in_output,
    )
    if rules == TokenRules():
        return None
    joined = [worker for worker in use.served.pool.workers if worker.peer]
    if any(Feature.TOKEN_RULES not in worker.features for worker in joined):
        field = min(body.model_fields_set & _RULE_FIELDS)
        raise invalid(field, "a worker of this model is too old for it")
    return rules
