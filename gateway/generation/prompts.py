"""Prompts in all their shapes, as tokens."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

from gateway.generation.catalog import ServedModel
from gateway.generation.errors import overflow, too_long
from gateway.generation.media import RequestMedia
from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.errors import invalid
from protocol.media import Modality
from protocol.tasks import Piece, SpecialTokenMode
from protocol.tokens import count, pack

Prompt = list[Piece]
_CHARACTERS_A_CALL = 2**17  # other requests get the tokenizer between two calls
_IDS_AT_ONCE = 2**16  # a thread keeps the interpreter for so long


def packed_ids(ids: Sequence[Any], field: str, served: ServedModel) -> bytes:
    size = served.info.vocabulary.size
    blocks = (ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE))
    return b"".join(_packed(block, field, size) for block in blocks)


def _packed(ids: Sequence[Any], field: str, size: int) -> bytes:
    if set(map(type, ids)) != {int}:
        other = next(id for id in ids if type(id) is not int)
        raise invalid(field, f"a token id is a whole number, not {other!r:.40}")
    for id in (min(ids), max(ids)):
        if not 0 <= id < size:
            hint = "send text, or ids from this model's own tokenizer"
            raise invalid(field, f"the token id {id} is outside the vocabulary of {size}; {hint}")
    return pack(ids)


def read_prompt(
    value: Any, field: str, served: ServedModel, media: RequestMedia | None = None
) -> Prompt:
    """A text, token ids, or a mix of the two."""
    value = _unwrapped(value, field, media) if isinstance(value, dict) else value
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        raise invalid(field, "give a text, or a list of texts and token ids")
    if str not in map(type, value):
        return [packed_ids(value, field, served)] if value else []
    prompt: Prompt = []
    for is_text, group in groupby(value, lambda item: isinstance(item, str)):
        items = list(group)
        prompt += items if is_text else [packed_ids(items, field, served)]
    return prompt


def _unwrapped(entry: dict[str, Any], field: str, media: RequestMedia | None) -> Any:
    """Either of the objects that llama-server takes for multimodal input, as a text."""
    parts, text, files = map(entry.get, ("content", "prompt_string", "multimodal_data"))
    if files:
        field = f"{field}.multimodal_data"
        if not (isinstance(text, str) and isinstance(files, list) and {*map(type, files)} == {str}):
            raise invalid(field, "give a list of base64 texts, beside a prompt_string")
        return _taking(media, field).mark_in(text, field, files)
    if not isinstance(parts, list):
        return text
    return "".join(_part(part, f"{field}.content[{n}]", media) for n, part in enumerate(parts))


def _part(part: Any, field: str, media: RequestMedia | None) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"image_url": {"url": str(source)} | str(source)}:
            return _taking(media, field).mark(Modality.IMAGE, field, source)
        case {"input_audio": {"data": str(source)} | {"url": str(source)}}:
            return _taking(media, field).mark(Modality.AUDIO, field, source)
        case {"type": "input_video" | "video_url"}:
            return _taking(media, field).mark("video", field, "")
    raise invalid(field, 'give {"type": "text", "text": ...}, an image_url or an input_audio')


def _taking(media: RequestMedia | None, field: str) -> RequestMedia:
    if media is None:
        raise invalid(field, "this route reads only text")
    return media


def read_prompts(value: Any, field: str, use: ModelUse) -> list[Prompt]:
    """A list with a token id in it is one prompt. Any other list is several."""
    if not isinstance(value, list) or any(isinstance(item, int | float) for item in value):
        return [read_prompt(value, field, use.served, use.media)]
    if not 0 < len(value) <= limits.INPUTS:
        raise invalid(field, f"give at least one, and no more than the limit of {limits.INPUTS}")
    return [
        read_prompt(item, f"{field}[{n}]", use.served, use.media) for n, item in enumerate(value)
    ]


async def tokenize(
    prompts: Sequence[Prompt],
    field: str,
    use: ModelUse,
    *,
    add_special: bool,
    spelling: SpecialTokenMode = SpecialTokenMode.PARSED,
) -> list[bytes]:
    if use.media.has_files:
        prompts = await use.media.expanded(
            [*map(partial(_framed, use), prompts)] if add_special else prompts
        )
    calls: list[list[Prompt]] = [[]]
    in_call = 0
    for prompt in prompts:
        n = sum(len(piece) for piece in prompt if isinstance(piece, str))
        check_characters(n, field, use.served)
        if in_call > _CHARACTERS_A_CALL:
            calls, in_call = [*calls, []], 0
        calls[-1].append(prompt)
        in_call += n
    return [
        tokens
        for call in calls
        for tokens in await use.tokenize(call, add_special=add_special, spelling=spelling)
    ]


def _framed(use: ModelUse, prompt: Prompt) -> Prompt:
    """The tokenizer would put the special tokens around only the text before the first file."""
    if not any(isinstance(piece, str) and use.media.is_in(piece) for piece in prompt):
        return prompt
    own = use.served.info.vocabulary
    return [pack([own.bos] * own.add_bos), *prompt, *[pack([own.eos])] * own.add_eos]


def check_characters(n: int, field: str, served: ServedModel) -> None:
    n_ctx = served.info.n_ctx
    if n > (limit := max(limits.TEXT_CHARACTERS, 16 * n_ctx)):
        message = f"{field} exceeds the available context size: the limit is {limit} characters"
        raise overflow(message, field, n_ctx)


def check_lengths(
    prompts: Sequence[bytes], field: str, served: ServedModel, *, room_after: int
) -> None:
    n_ctx = served.info.n_ctx
    for index, tokens in enumerate(prompts):
        name = f"{field}[{index}]" if len(prompts) > 1 else field
        if not tokens:
            raise invalid(name, "it is empty, and must have at least one token")
        if count(tokens) + room_after > n_ctx:
            error = too_long(name, count(tokens), n_ctx)
            if not room_after:  # llama-server's words for an input to embed or rank
                error.message += ", so it is too large to process"
                if n_ctx < served.info.n_ctx_train:
                    error.message += "; raise the physical batch size (-ub) and the context (-c)"
            raise error


def as_text(data: bytes) -> str:
    return data.decode(errors="replace")
