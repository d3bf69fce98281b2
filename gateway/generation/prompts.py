"""Reads prompts in all the shapes that clients send, and tokenizes them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from gateway.generation.catalog import ServedModel
from gateway.generation.errors import overflow_error, too_long_error
from gateway.generation.media import RequestMedia
from gateway.generation.use import ModelUse
from gateway.http import limits
from gateway.http.errors import invalid
from protocol.media import Modality
from protocol.tasks import Piece, SpecialTokenMode
from protocol.tokens import count, pack

Prompt = list[Piece]
_CHARACTERS_A_CALL = 2**17  # other requests get the tokenizer between two calls
_IDS_AT_ONCE = 2**16  # a thread holds the GIL while it packs one such block


def pack_ids(ids: Sequence[Any], field: str, served: ServedModel) -> bytes:
    """Check a client's token ids against the vocabulary, and pack them."""
    size = served.info.vocabulary.size
    blocks = (ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE))
    return b"".join(_pack_block(block, field, size) for block in blocks)


def _pack_block(ids: Sequence[Any], field: str, size: int) -> bytes:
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
    """Read one prompt: a text, token ids, a mix of the two, or an object with media."""
    if isinstance(value, dict):
        value = _read_multimodal(value, field, media)
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        raise invalid(field, "give a text, or a list of texts and token ids")
    if str not in map(type, value):
        return [pack_ids(value, field, served)] if value else []
    prompt: Prompt = []
    for is_text, group in groupby(value, lambda item: isinstance(item, str)):
        items = list(group)
        prompt += items if is_text else [pack_ids(items, field, served)]
    return prompt


def _read_multimodal(entry: dict[str, Any], field: str, media: RequestMedia | None) -> Any:
    """Return one of llama-server's two objects for multimodal input as a text with markers."""
    parts, text, files = map(entry.get, ("content", "prompt_string", "multimodal_data"))
    if files:
        field = f"{field}.multimodal_data"
        if not (isinstance(text, str) and isinstance(files, list) and {*map(type, files)} == {str}):
            raise invalid(field, "give a list of base64 texts, beside a prompt_string")
        return _require_media(media, field).mark_files_in(text, field, files)
    if not isinstance(parts, list):
        return text
    return "".join(_read_part(part, f"{field}.content[{n}]", media) for n, part in enumerate(parts))


def _read_part(part: Any, field: str, media: RequestMedia | None) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"image_url": {"url": str(source)} | str(source)}:
            return _require_media(media, field).mark(Modality.IMAGE, field, source)
        case {"input_audio": {"data": str(source)} | {"url": str(source)}}:
            return _require_media(media, field).mark(Modality.AUDIO, field, source)
        case {"type": "input_video" | "video_url"}:
            return _require_media(media, field).mark("video", field, "")
    raise invalid(field, 'give {"type": "text", "text": ...}, an image_url or an input_audio')


def _require_media(media: RequestMedia | None, field: str) -> RequestMedia:
    if media is None:
        raise invalid(field, "this route reads only text")
    return media


def read_prompts(value: Any, field: str, use: ModelUse) -> list[Prompt]:
    """Read one prompt or several. A list with a token id in it is one; any other is several."""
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
    special_tokens: SpecialTokenMode = SpecialTokenMode.PARSED,
) -> list[bytes]:
    """Tokenize prompts, with their media. `field` is the one to blame for too long a text."""
    if use.media.has_files:
        if add_special:
            prompts = [_add_bos_and_eos(use, prompt) for prompt in prompts]
        prompts = await use.media.expand_markers(prompts)
    calls: list[list[Prompt]] = [[]]
    in_call = 0
    for prompt in prompts:
        n = sum(len(piece) for piece in prompt if isinstance(piece, str))
        check_characters(n, field, use.served)
        if in_call > _CHARACTERS_A_CALL:
            calls.append([])
            in_call = 0
        calls[-1].append(prompt)
        in_call += n
    return [
        tokens
        for call in calls
        for tokens in await use.tokenize(
            call, add_special=add_special, special_tokens=special_tokens
        )
    ]


def _add_bos_and_eos(use: ModelUse, prompt: Prompt) -> Prompt:
    """Put BOS and EOS around a prompt that has media.

    The tokenizer would put them around only the text before the first file.
    """
    if not any(isinstance(piece, str) and use.media.has_marker(piece) for piece in prompt):
        return prompt
    vocabulary = use.served.info.vocabulary
    start = pack([vocabulary.bos] if vocabulary.add_bos else [])
    end = [pack([vocabulary.eos])] if vocabulary.add_eos else []
    return [start, *prompt, *end]


def check_characters(n: int, field: str, served: ServedModel) -> None:
    """Refuse a text that is far too long for the context, before it is tokenized."""
    n_ctx = served.info.n_ctx
    if n > (limit := max(limits.TEXT_CHARACTERS, 16 * n_ctx)):
        message = f"{field} exceeds the available context size: the limit is {limit} characters"
        raise overflow_error(message, field, n_ctx)


def check_lengths(
    prompts: Sequence[bytes], field: str, served: ServedModel, *, room_after: int
) -> None:
    """Refuse a prompt that is empty, or leaves fewer than `room_after` tokens of the context."""
    n_ctx = served.info.n_ctx
    for index, tokens in enumerate(prompts):
        name = f"{field}[{index}]" if len(prompts) > 1 else field
        if not tokens:
            raise invalid(name, "it is empty, and must have at least one token")
        if count(tokens) + room_after > n_ctx:
            error = too_long_error(name, count(tokens), n_ctx)
            if not room_after:  # llama-server's words for an input to embed or rank
                error.message += ", so it is too large to process"
                if n_ctx < served.info.n_ctx_train:
                    error.message += "; raise the physical batch size (-ub) and the context (-c)"
            raise error


def as_text(data: bytes) -> str:
    return data.decode(errors="replace")
