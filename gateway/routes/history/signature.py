"""The signature of a thinking block. It proves nothing, but clients drop a block that has none.

It also carries reasoning that the client asked not to see, so that the next turn has it again.
The `encrypted_content` of a compaction carries its summary in the same way.
"""

import base64

_MARK = "slotpool:"


def sign(hidden_thought: str) -> str:
    return _MARK + base64.b64encode(hidden_thought.encode()).decode()


def thought_in(signature: str) -> str:
    """Return the reasoning that a signature carries. Another server's signature carries none."""
    if not signature.startswith(_MARK):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_MARK)).decode()
    except ValueError:
        return ""
