"""A task's spans of media, checked before llama.cpp sees any of its ids."""

from array import array
from collections.abc import Sequence

from protocol.media import Media, MediaSpan, ProjectorInfo, span_ids


def spans_of(media: Sequence[Media]) -> list[tuple[MediaSpan, Media]]:
    """In the order of the prompt."""
    pairs = ((span, file) for file in media for span in file.spans)
    return sorted(pairs, key=lambda pair: pair[0].offset)


def text_of(
    tokens: "array[int]", media: Sequence[Media], projector: ProjectorInfo | None
) -> "array[int]":
    """A prompt without its spans. Raises ValueError unless they hold what this projector gives."""
    text, start = array("i"), 0
    for span, file in spans_of(media):
        if not (
            projector
            and start <= span.offset < span.end <= len(tokens)
            and tokens[span.offset : span.end].tobytes()
            == span_ids(projector.fingerprint, file.digest, span.part, span.n_cells)
        ):
            raise ValueError("the model's projector has changed; send the request again")
        text += tokens[start : span.offset]
        start = span.end
    return text + tokens[start:] if media else tokens
