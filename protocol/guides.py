"""The wire form of a guide: an llguidance grammar, and any of its text that the prompt holds.

That text stands in a header before the grammar. A worker that does not know the header refuses the
guide, and so never enforces the grammar from its start by mistake.
"""

_HEADER = "%begun "


def make_guide(begun: str, grammar: str) -> str:
    """Build the guide for a grammar whose first characters, `begun`, end the prompt."""
    return f"{_HEADER}{len(begun)}\n{begun}{grammar}" if begun else grammar


def split_guide(guide: str) -> tuple[str, str]:
    """Return the text that the prompt already holds, and the grammar."""
    if not guide.startswith(_HEADER):
        return "", guide
    length, _, rest = guide.removeprefix(_HEADER).partition("\n")
    return rest[: int(length)], rest[int(length) :]
