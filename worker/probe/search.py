"""Find the largest size that fits, with few measurements."""

from collections.abc import Callable, Sequence


def largest(low: int, high: int, first: int, slack: Callable[[int], Sequence[int]]) -> int:
    """`low` fits. `slack` gives each device's spare bytes, which fall about in a line.

    The answer was seen to fit. It can be a little low where the line bends.
    """
    guess, missed = min(max(first, low + 1), high), False
    while low < guess <= high:
        fits = min(slack(guess)) >= 0
        other, low, high = (low, guess, high) if fits else (guess, low, guess - 1)
        ends = [
            low + here * (other - low) // (here - there)
            for here, there in zip(slack(low), slack(other), strict=True)
            if (here - there) * (other - low) > 0
        ]
        guess = min([*ends, high])
        if missed and not fits:
            guess = min(guess, (low + high + 1) // 2)
        missed = not fits
    return low
