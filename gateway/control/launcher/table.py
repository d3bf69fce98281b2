"""What was chosen, for the user to read."""

from collections.abc import Sequence

from protocol.launch.layout import MIB, Arrangement

_HEADS = "model worker device weights cache buffers left slots context tokens"
_NO_LIMIT = 2**60
_N_NAMES = 3  # columns that are aligned left


def table(names: Sequence[str], arrangement: Arrangement, host_tier: int) -> str:
    """A row for each device of each worker."""
    rows, left = [_HEADS.split()], dict(arrangement.left)
    pairs = zip(names, arrangement.workers, strict=True)
    for id, (name, layout) in enumerate((name, each) for name, own in pairs for each in own):
        sizes = layout.sizes
        first, last = [name, str(id)], [sizes.n_slots, sizes.n_ctx, sizes.n_ctx_total]
        for device, used in layout.usage.items():
            memory = [
                round(n / MIB) for n in (used.weights, used.cache, used.compute, left[device])
            ]
            rows.append([*first, device, *(f"{n:,}" for n in memory + last)])
            first, last = ["", ""], []
    widths = [max(len(row[n]) for row in rows if n < len(row)) for n in range(len(rows[0]))]
    lines = [
        "  ".join(
            cell.ljust(widths[n]) if n < _N_NAMES else cell.rjust(widths[n])
            for n, cell in enumerate(row)
        )
        for row in rows
    ]
    lines.append("Memory is in MiB. A slot holds up to `context`, and all of them `tokens`.")
    if 0 < host_tier < _NO_LIMIT:
        lines.append(f"Of the RAM left, up to {host_tier // MIB:,} MiB keep conversations.")
    return "\n".join(lines)
