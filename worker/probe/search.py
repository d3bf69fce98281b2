"""Searches for the largest size that fits in memory, with few measurements."""

from collections.abc import Callable, Sequence


def find_largest(low: int, high: int, first: int, slack: Callable[[int], Sequence[int]]) -> int:
    """Return the largest size from `low`, which fits, to `high`. The first to be tried is `first`.

    `slack` gives each device's spare bytes at a size. They fall about linearly, so the search
    interpolates. The answer was seen to fit, but can be a little low where the line bends.
    """
    size = min(max(first, low + 1), high)
    missed_before = False
    while low < size <= high:
        fits = min(slack(size)) >= 0
        if fits:
            other, low = low, size
        else:
            other, high = size, size - 1
        # The size at which each device runs out, on the line through `low` and `other`.
        limits = [
            low + at_low * (other - low) // (at_low - at_other)
            for at_low, at_other in zip(slack(low), slack(other), strict=True)
            if (at_low - at_other) * (other - low) > 0
        ]
        size = min([*limits, high])
        if missed_before and not fits:  # The line is a poor guide, so bisect.
            size = min(size, (low + high + 1) // 2)
        missed_before = not fits
    return low
