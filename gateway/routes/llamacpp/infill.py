"""/infill: a completion whose prompt is built around a gap in a file."""

from typing import Any

from aiohttp import web

from gateway.generation.generate import Generation
from gateway.generation.params import ParamFields, read_params
from gateway.generation.prompts import Prompt, read_prompt, tokenize
from gateway.generation.use import ModelUse
from gateway.http.body import Body
from gateway.http.errors import ApiError
from gateway.http.exchange import Route
from gateway.routes.call import Call
from gateway.routes.llamacpp.completion import NativeBody, NativeRenderer, finish_native
from gateway.routes.respond import admit_and_respond
from protocol.model import NO_TOKEN, FillInTokens, ModelInfo
from protocol.tasks import SpecialTokenMode
from protocol.tokens import pack, unpack


class Snippet(Body):
    """Text from another file, as context."""

    text: str
    filename: str = "tmp"


class InfillBody(NativeBody):
    """The body of /infill."""

    input_prefix: Any
    input_suffix: Any
    input_extra: list[Snippet] = []
    prompt: str = ""


def _extra_prompt(snippets: list[Snippet], marks: FillInTokens) -> Prompt:
    """Lay out other files, as Qwen2.5-Coder's repositories if the model has those tokens."""
    prompt: Prompt = []
    if marks.repository != NO_TOKEN:
        prompt += [pack([marks.repository]), "myproject\n"]
    separator = pack([marks.file_separator]) if marks.file_separator != NO_TOKEN else None
    for snippet in snippets:
        prompt += [separator, f"{snippet.filename}\n"] if separator else ["\n\n--- snippet ---\n\n"]
        prompt.append(snippet.text)
    return [*prompt, separator, "filename\n"] if separator else prompt


def _assemble(
    parts: list[list[int]], info: ModelInfo, marks: FillInTokens, n_predict: int, suffix_first: bool
) -> list[int]:
    """Cut the parts to size, and join them into a fill-in-the-middle prompt.

    The text around the gap gets one batch, 3/4 of it for the prefix. Other files get the rest.
    """
    extra, prefix, suffix, begun = parts
    room = info.n_ctx - min(2 * max(n_predict, 1), info.n_ctx // 4) - 4
    around = min(info.n_batch, room)
    n_suffix = max(around // 4 - 2 - len(begun), 0)
    n_prefix = min(around // 4 * 3, room - len(begun))
    before = [marks.prefix, *_last(prefix, n_prefix), *begun]
    after = [marks.suffix, *suffix[:n_suffix]]
    start = [info.vocabulary.bos] if info.vocabulary.add_bos else []
    # While the context allows, the share of the other files is fixed, so that their cache holds.
    n_extra = room - (around if around < room else len(before) + len(after))
    return [
        *_last(extra, n_extra),
        *start,
        *(after + before if suffix_first else before + after),
        marks.middle,
    ]


def _last(tokens: list[int], n: int) -> list[int]:
    return tokens[-n:] if n > 0 else []


async def build_infill(
    body: InfillBody, fields: dict[str, Any], use: ModelUse
) -> tuple[Generation, NativeRenderer]:
    """Return what to generate for an /infill request, and how to write its reply."""
    served = use.served
    marks = served.info.vocabulary.fill_in
    if marks is None:
        raise ApiError(501, f"infill is not supported by {served.name}: it has no fill-in tokens")
    params = await read_params(fields, use)
    texts: list[Prompt] = await use.offload(
        lambda: [
            _extra_prompt(body.input_extra, marks),
            read_prompt(body.input_prefix, "input_prefix", served),
            read_prompt(body.input_suffix, "input_suffix", served),
            [body.prompt],
        ]
    )
    parts = await tokenize(
        texts,
        "input_prefix",
        use,
        add_special=False,
        special_tokens=SpecialTokenMode.CONTROL_AS_TEXT,
    )
    suffix_first = served.config.chat_settings.spm_infill
    tokens = _assemble(list(map(unpack, parts)), served.info, marks, params.n_predict, suffix_first)
    generation = Generation(
        prompts=[pack(tokens)],
        field="prompt",
        params=params,
        slot_is_hint=True,  # llama.vim always names slot 0, and every editor would queue there
    )
    return await finish_native(body, generation, use)


async def infill(call: Call) -> web.StreamResponse:
    """Fill in the middle, between a prefix and a suffix."""
    body = await call.body(InfillBody)
    return await admit_and_respond(call, body, build_infill)


ROUTES = (Route("POST", ("/infill",), infill, (InfillBody, ParamFields)),)
