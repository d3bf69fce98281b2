"""How long prompts and copies may hold the streams up."""

_PAUSE_STEPS = 12  # a stream may be held up by this many of its steps, so prefill loses 1/12
_SHORTEST_PAUSE = 0.05  # seconds; no reader notices less

STREAMS_SHARE = 0.25
"""Where a prompt needs whole passes, the streams then run for this share of each pass's time."""


def longest_pause(stream_seconds: float) -> float:
    """Return the seconds that streams may wait, given the time of one of their steps."""
    return max(_PAUSE_STEPS * stream_seconds, _SHORTEST_PAUSE)
