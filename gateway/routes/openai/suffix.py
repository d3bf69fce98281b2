"""A text completion with `suffix`, as a fill-in-the-middle prompt."""

from collections.abc import Sequence

from gateway.generation.body import GenerationBody
from gateway.generation.errors import too_long_error
from gateway.generation.prompts import Prompt, tokenize
from gateway.generation.truncation import cut, divide_limit
from gateway.generation.use import ModelUse
from gateway.http.errors import invalid
from protocol.tasks import SpecialTokenMode
from protocol.tokens import count, pack


async def fill_in_prompts(
    prompts: Sequence[Prompt], suffix: str, body: GenerationBody, n_predict: int, use: ModelUse
) -> list[bytes]:
    """Return a prompt for each prefix. Truncation drops what is farthest from the gap."""
    served = use.served
    info = served.info
    if (marks := info.vocabulary.fill_in) is None:
        raise invalid("suffix", f"{served.name} has no fill-in tokens; use a model for code")
    as_text = SpecialTokenMode.CONTROL_AS_TEXT
    prefixes = await tokenize(prompts, "prompt", use, add_special=False, special_tokens=as_text)
    [ending] = await tokenize([[suffix]], "suffix", use, add_special=False, special_tokens=as_text)
    start = pack([info.vocabulary.bos] if info.vocabulary.add_bos else [])
    middle = pack([marks.middle])
    limit = body.prompt_limit(info.n_ctx, n_predict)
    if limit is None and count(ending) > info.n_ctx:  # before it is copied for each prompt
        raise too_long_error("suffix", count(ending), info.n_ctx)

    def lay_out(prefix: bytes) -> bytes:
        n_before, n_after = count(prefix), count(ending)
        if limit is not None:
            n_before, n_after = divide_limit(prefix, ending, limit - count(start) - 3)
        before = pack([marks.prefix]) + cut(prefix, n_before, "left")
        after = pack([marks.suffix]) + cut(ending, n_after, "right")
        suffix_first = served.config.chat_settings.spm_infill
        return start + (after + before if suffix_first else before + after) + middle

    return list(map(lay_out, prefixes))
