"""Each result against its target, as an SVG whose colours suit light and dark pages."""

import math
from collections.abc import Sequence
from html import escape

from bench.report import Result, Verdict

_WIDTH, _LINE, _TOP = 920, 21, 66
_AXIS, _DOUBLING, _MOST_DOUBLINGS = 585, 60, 2  # where the target is, and the scale around it
_TEXT, _MET, _MISSED = "#768390", "#2da44e", "#e5534b"


def draw(caption: str, results: Sequence[Result]) -> str:
    """Return the SVG, with a bar for each result that has a target."""
    shapes, y = [], _TOP
    for result in results:
        y += _LINE + 7
        shapes.append(
            _text(12, y, result.title[:1].upper() + result.title[1:], 'font-weight="600"')
        )
        for verdict in result.verdicts:
            if verdict.margin is not None:
                y += _LINE
                shapes += _bar(verdict, verdict.margin, y)
    height = y + 20
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img"'
            f' width="{_WIDTH}" font-family="system-ui, sans-serif" font-size="13" fill="{_TEXT}">',
            "<title>Each benchmark result against its target</title>",
            _text(12, 24, "Results against their targets", 'font-size="17" font-weight="600"'),
            _text(12, 44, caption),
            *_grid(height - 10),
            *shapes,
            "</svg>\n",
        ]
    )


def _grid(bottom: int) -> list[str]:
    shapes = []
    for step, label in enumerate(("¼", "½", "target", "2×", "4×"), -_MOST_DOUBLINGS):
        x = _AXIS + step * _DOUBLING
        opacity = 1 if step == 0 else 0.25
        shapes.append(_text(x, _TOP + 6, label, 'text-anchor="middle"'))
        shapes.append(f'<path d="M{x} {_TOP + 14}V{bottom}" stroke="{_TEXT}" opacity="{opacity}"/>')
    return shapes


def _bar(verdict: Verdict, margin: float, y: int) -> list[str]:
    """Draw a bar from the target: to the right if the result is better, else to the left."""
    length = max(min(abs(math.log2(margin)), _MOST_DOUBLINGS) * _DOUBLING, 3)
    x = _AXIS if margin >= 1 else _AXIS - length
    colour = _MET if margin >= 1 else _MISSED
    return [
        _text(24, y, verdict.label),
        f'<rect x="{x:.1f}" y="{y - 11}" width="{length:.1f}" height="13" fill="{colour}"/>',
        _text(775, y, verdict.result, f'text-anchor="end" font-weight="600" fill="{colour}"'),
        _text(790, y, verdict.goal),
    ]


def _text(x: int, y: int, content: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(content)}</text>'
