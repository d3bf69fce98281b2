"""The journal as one Markdown page."""

import re
import time
from pathlib import Path

from scripts.gpu_check.stages import Journal, State

_OUTPUT_LINES, _LOG_LINES = 200, 40


def verdict(journal: Journal) -> str:
    parts = [
        f"{state}: {', '.join(names)}."
        for state in (State.FAILED, State.SKIPPED, State.PENDING)
        if (names := journal.named(state))
    ]
    return " ".join(parts) or "Every stage passed."


def render(journal: Journal, simulated: bool) -> str:
    """A rehearsal marks each line that has a number, so that none can be quoted without it."""

    def marked(line: str) -> str:
        return f"{line}  [simulated]" if simulated and re.search(r"\d", line) else line

    title = "GPU check on a SIMULATED device: no figure is a card's" if simulated else "GPU check"
    lines = [f"# {title}", "", f"**{verdict(journal)}**"]
    for name in journal.stages:
        lines += ["", f"## {name}: {journal.state(name)}"]
        if outcome := journal.outcome(name):
            ended = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(outcome.ended))
            lines += ["", f"{outcome.ended - outcome.started:.0f} s, until {ended}"]
            text = _tail(journal.file(name, "out"), _OUTPUT_LINES)
            if outcome.error:
                text += _tail(journal.file(name, "log"), _LOG_LINES)
                text += [f"FAILED: {outcome.error}"]
            lines += ["", "```", *text, "```"] if text else []
    return "".join(f"{marked(line)}\n" for line in lines)


def _tail(file: Path, n_lines: int) -> list[str]:
    lines = file.read_text(errors="replace").strip("\n").splitlines()
    cut = [f"(the beginning is in stages/{file.name})"] if len(lines) > n_lines else []
    return cut + lines[-n_lines:]
