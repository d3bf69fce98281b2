"""Reads a request's sampling fields into `Params`, and writes them back as JSON."""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Annotated, Any

import orjson
from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field, create_model

from gateway.generation.use import ModelUse
from gateway.generation.vllm_fields import refuse_unsupported
from gateway.http import limits
from gateway.http.body import Body, validate
from gateway.http.errors import invalid
from gateway.http.fragments import serialize_fragment
from gateway.http.json_limits import check_json
from protocol.options import OptionField, declared
from protocol.params import UNLIMITED, Params
from protocol.stages import parse_stages, stages_named
from protocol.tasks import SpecialTokenMode
from protocol.tokens import count, unpack

_ALIASES = {
    "n_predict": ("max_completion_tokens", "max_tokens"),
    "repeat_penalty": ("repetition_penalty",),
}
_STRONGEST_BIAS = 1e6


def _json_name(name: str) -> str:
    return name.replace("speculative_", "speculative.")


def _as_list(value: Any) -> Any:
    """Return a value as a list. SillyTavern sends some lists as their JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        check_json([value], "a list given as text")
        return orjson.loads(value)
    return [value] if isinstance(value, str) else value


def _stage_names(value: Any) -> Any:
    return parse_stages(value) if isinstance(value, str) and "[" not in value else _as_list(value)


def _text_list_validator(most: int) -> Callable[[list[str | None]], tuple[str, ...]]:
    """Return a validator that drops empty and repeated texts, and limits the rest."""

    def check(texts: list[str | None]) -> tuple[str, ...]:
        distinct = tuple(dict.fromkeys(filter(None, texts)))
        if len(distinct) > most or any(len(text) > limits.STOP_CHARACTERS for text in distinct):
            raise ValueError(f"the limit is {most} strings of {limits.STOP_CHARACTERS} characters")
        return distinct

    return check


def _bias_pairs(value: Any) -> list[tuple[int | str, float]]:
    if isinstance(value, dict) and len(value) <= limits.BIASES:
        value = [
            (int(key) if key.removeprefix("-").isdecimal() else key, bias)
            for key, bias in value.items()
        ]
    pairs = _as_list(value or [])
    if not isinstance(pairs, list) or len(pairs) > limits.BIASES:
        raise ValueError(f"give a list or an object, within the limit of {limits.BIASES} entries")
    return [_bias_pair(pair) for pair in pairs if not _shows_ignore_eos(pair)]


def _shows_ignore_eos(pair: Any) -> bool:
    """Return whether this is one of the null biases that `params_json` writes for `ignore_eos`."""
    return isinstance(pair, dict) and pair.get("bias", False) is None


def _bias_pair(pair: Any) -> tuple[int | str, float]:
    match pair:
        case {"token": token, "bias": bias}:  # as generation_settings shows it
            return _bias_pair([token, bias])
        case [bool(), _]:
            pass
        case [int() | str() as token, False]:
            return token, -math.inf
        case [int() | str() as token, int() | float() as bias] if bias is not True:
            return token, min(max(float(bias), -_STRONGEST_BIAS), _STRONGEST_BIAS)
    raise ValueError("each entry is a token id or a text, with a number or false")


_SPECIAL_TYPES: dict[str, Any] = {
    "stop": Annotated[
        list[str | None],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
        AfterValidator(_text_list_validator(limits.STOPS)),
    ],
    "dry_sequence_breakers": Annotated[
        list[str | None],
        BeforeValidator(_as_list),
        AfterValidator(_text_list_validator(limits.BREAKERS)),
    ],
    "samplers": Annotated[
        list[str],
        BeforeValidator(_stage_names),
        AfterValidator(stages_named),
    ],
    "logit_bias": Annotated[Any, AfterValidator(_bias_pairs)],
}


def _pydantic_field(field: OptionField) -> tuple[Any, Any]:
    kind = (
        _SPECIAL_TYPES.get(field.name)
        or Annotated[field.type, AfterValidator(field.option.bounded)]
    )
    names = AliasChoices(_json_name(field.name), *_ALIASES.get(field.name, ()))
    return kind, Field(None, validation_alias=names, description=field.option.help)


_FIELDS: dict[str, Any] = {field.name: _pydantic_field(field) for field in declared(Params)}
ParamFields: type[BaseModel] = create_model("Params", __base__=Body, **_FIELDS)


async def read_params(data: dict[str, Any], use: ModelUse) -> Params:
    """Return the model's default parameters, with those that the request sets in their place."""
    if isinstance(nested := data.get("speculative"), dict):
        data = {f"speculative.{name}": value for name, value in nested.items()} | data
    refuse_unsupported(data)
    parsed = validate(ParamFields, data)
    given = {name: getattr(parsed, name) for name in parsed.model_fields_set}
    if given.get("n_predict", 0) < 0:
        del given["n_predict"]  # as in llama-server, -1 asks for the server's own limit
    if given.get("dry_base", 1) < 1:  # it would turn DRY off; llama-server takes its default too
        del given["dry_base"]
    if given.get("repeat_penalty", 1) != 1 and data.get("repeat_penalty") is None:
        given.setdefault("repeat_last_n", -1)  # repetition_penalty looks back on all tokens
    for name in ("stop", "logit_bias", "grammar"):
        if name in given and not given[name]:
            del given[name]
    if "logit_bias" in given:
        given["logit_bias"] = await _tokenize_biases(given["logit_bias"], use)
    params = replace(use.served.defaults, **given)
    return params if params.n_predict >= 0 else replace(params, n_predict=UNLIMITED)


async def _tokenize_biases(
    pairs: list[tuple[int | str, float]], use: ModelUse
) -> tuple[tuple[int, float], ...]:
    """Return the biases by token id. A text's bias goes to each of its tokens."""
    size = use.served.info.vocabulary.size
    texts = [[token] for token, _ in pairs if isinstance(token, str)]
    if sum(len(text) for [text] in texts) > limits.BIASES * 16:
        raise invalid(
            "logit_bias", f"its texts are over the limit of {limits.BIASES * 16} characters"
        )
    text_tokens = await use.tokenize(texts, special_tokens=SpecialTokenMode.CONTROL_AS_TEXT)
    if (n := len(pairs) - len(texts) + sum(map(count, text_tokens))) > limits.BIASES:
        raise invalid("logit_bias", f"it comes to {n} tokens, over the limit of {limits.BIASES}")
    tokenized = iter(text_tokens)
    biases = [
        (id, bias)
        for token, bias in pairs
        for id in (unpack(next(tokenized)) if isinstance(token, str) else [token])
    ]
    if outside := [token for token, _ in biases if not 0 <= token < size]:
        raise invalid(
            "logit_bias", f"the token id {outside[0]} is outside the vocabulary of {size}"
        )
    return tuple(biases)


def params_json(params: Params, endings: Sequence[int] = ()) -> dict[str, Any]:
    """Return the parameters as llama-server shows them.

    `endings` are the tokens that `ignore_eos` bans, which it shows as biases.
    """
    shown = {_json_name(field.name): getattr(params, field.name) for field in fields(params)}
    biases: list[dict[str, Any]] = [
        {"token": token, "bias": bias if bias > -math.inf else False}
        for token, bias in params.logit_bias
    ]
    biases += [{"token": token, "bias": None} for token in endings]
    return shown | {
        "max_tokens": params.n_predict,
        "logit_bias": serialize_fragment(biases) if biases else [],
    }
