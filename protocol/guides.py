"""A guide is an llguidance grammar, which may be led by text that the prompt has written of it.

A worker that does not know that lead refuses the guide, and so never enforces it from the start.
"""

_LEAD = "%begun "


def begun_guide(begun: str, grammar: str) -> str:
    return f"{_LEAD}{len(begun)}\n{begun}{grammar}" if begun else grammar


def split_guide(guide: str) -> tuple[str, str]:
    """The begun text, and the grammar."""
    if not guide.startswith(_LEAD):
        return "", guide
    length, _, rest = guide.removeprefix(_LEAD).partition("\n")
    return rest[: int(length)], rest[int(length) :]
