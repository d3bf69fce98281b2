"""Find the media spans in a prompt, and check them before llama.cpp sees any of its ids."""

from array import array
from collections.abc import Sequence

from protocol.media import Media, MediaSpan, ProjectorInfo, span_ids

_PROJECTOR_CHANGED = "the model's projector has changed; send the request again"


def sorted_spans(media: Sequence[Media]) -> list[tuple[MediaSpan, Media]]:
    """Return each span with its file, in the order of the prompt."""
    pairs = ((span, file) for file in media for span in file.spans)
    return sorted(pairs, key=lambda pair: pair[0].offset)


def strip_spans(
    tokens: "array[int]", media: Sequence[Media], projector: ProjectorInfo | None
) -> "array[int]":
    """Return a prompt's text tokens. Raise ValueError unless its spans are this projector's."""
    if not media:
        return tokens
    text = array("i")
    start = 0
    for span, file in sorted_spans(media):
        if not (projector and start <= span.offset < span.end <= len(tokens)):
            raise ValueError(_PROJECTOR_CHANGED)
        expected = span_ids(projector.fingerprint, file.digest, span.part, span.n_cells)
        if tokens[span.offset : span.end].tobytes() != expected:
            raise ValueError(_PROJECTOR_CHANGED)
        text += tokens[start : span.offset]
        start = span.end
    return text + tokens[start:]
