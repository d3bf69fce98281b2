"""Limits on how long prefill and cache copies may hold the streams up."""

_PAUSE_STEPS = 12  # a stream may be held up by this many of its steps, so prefill loses 1/12
_MIN_PAUSE_SECONDS = 0.05  # no reader notices a shorter pause

STREAMS_SHARE = 0.25
"""Where a prompt needs whole passes, the streams then run for this share of each pass's time."""


def longest_pause(stream_seconds: float) -> float:
    """Return the seconds that streams may wait, given the time of one of their steps."""
    return max(_PAUSE_STEPS * stream_seconds, _MIN_PAUSE_SECONDS)
