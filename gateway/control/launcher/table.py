"""The table of workers and their memory that a start and --check print."""

from collections.abc import Sequence
from itertools import zip_longest

from protocol.launch.layout import MIB, Arrangement

_HEADINGS = "model worker device weights cache buffers left slots context tokens"
_N_TEXT_COLUMNS = 3  # they are aligned left
_UNLIMITED_BYTES = 2**60  # a tier of this size or more has no limit


def format_table(names: Sequence[str], arrangement: Arrangement, host_tier_bytes: int) -> str:
    """Return a row for each device of each worker, and a legend."""
    left = dict(arrangement.left)
    models = zip(names, arrangement.workers, strict=True)
    workers = [(name, layout) for name, layouts in models for layout in layouts]
    rows = [_HEADINGS.split()]
    for id, (name, layout) in enumerate(workers):
        sizes = [layout.sizes.n_slots, layout.sizes.n_ctx, layout.sizes.n_ctx_total]
        for n, (device, used) in enumerate(layout.usage.items()):
            n_bytes = (used.weights, used.cache, used.compute, left[device])
            memory = [f"{round(each / MIB):,}" for each in n_bytes]
            if n == 0:
                rows.append([name, str(id), device, *memory, *(f"{each:,}" for each in sizes)])
            else:
                rows.append(["", "", device, *memory])
    lines = _align_columns(rows)
    lines.append("Memory is in MiB. A slot holds up to `context`, and all of them `tokens`.")
    if 0 < host_tier_bytes < _UNLIMITED_BYTES:
        lines.append(f"Of the RAM left, up to {host_tier_bytes // MIB:,} MiB keep conversations.")
    return "\n".join(lines)


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return [
        "  ".join(
            cell.ljust(widths[n]) if n < _N_TEXT_COLUMNS else cell.rjust(widths[n])
            for n, cell in enumerate(row)
        )
        for row in rows
    ]
