"""The types through which other packages use an engine. Nothing here loads llama.cpp."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from worker.engine.plan import Plan

Logits = NDArray[np.float32]
Ids = NDArray[np.integer]
States = NDArray[np.float32]  # a hidden state, or a row for each of several tokens
SavedState = memoryview

UPLOAD_TOKENS = 32  # a pass of at least so many tokens copies the CPU's weights to the GPU
N_CANDIDATES = 128  # a device's top-k: the default 40, with room for 64 penalised tokens and bans


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What one model can do on one device. What that costs is measured, and is in `Costs`."""

    n_slots: int
    n_ctx: int  # the cells of one sequence
    n_cells: int  # the cells of all sequences together
    n_spare: int = 0  # sequences beyond the slots', for caches that lost their slot
    n_snapshots: int = 0  # sequences beyond those, which each hold a checkpoint
    n_ubatch: int = 512  # most tokens in a pass
    n_batch: int = 512  # most tokens in a step of one prompt, whose passes several GPUs can overlap
    n_outputs: int = 64  # most rows of logits in a step
    n_outputs_each: int = 64  # most rows of logits for one sequence
    unified: bool = True  # whether all sequences lie in one cache
    shares_cells: bool = True  # whether a copied prefix takes no more cells
    reads_own_cells: bool = True  # whether attention can skip other sequences' cells
    converts_cache: bool = False  # whether attention converts all cells in use, idle ones too
    recurrent: bool = False  # whether some layers or all have a recurrent state
    window: int = 0  # the tokens that sliding-window layers see, or 0 if there are none
    asynchronous: bool = False  # whether the host is free while a step runs
    pipelined: bool = False  # whether a launch may return while earlier ones run, on other GPUs
    uploads_weights: bool = False  # whether a pass of many tokens copies weights to the GPU
    tile: int = 1  # attention is quickest on a multiple of so many tokens
    untiled_slowdown: float = 1.0  # how many times as long attention takes on less than one tile
    row_group: int = 1  # matrix products are quickest on a multiple of so many tokens
    n_rollback: int = 0  # tokens that a recurrent state can undo, just after their step

    @property
    def n_sequences(self) -> int:
        return self.n_slots + self.n_spare + self.n_snapshots

    @property
    def snapshot_ids(self) -> range:
        return range(self.n_slots + self.n_spare, self.n_sequences)

    @property
    def max_draft_width(self) -> int:
        """The most tokens in a chunk that ends in a draft or in padding."""
        return self.n_rollback + 1 if self.recurrent else self.n_ubatch

    @property
    def speculates(self) -> bool:
        return self.max_draft_width > 1

    @property
    def rewinds(self) -> bool:
        """Whether any suffix of a sequence can be dropped."""
        return not (self.recurrent or self.window)

    def can_truncate(self, n_held: int, n: int) -> bool:
        """Return whether `n_held` tokens can be truncated to `n` without a checkpoint."""
        return self.rewinds or n == n_held or (not self.recurrent and n_held < self.window)

    @property
    def copies_partial_state(self) -> bool:
        """Whether a copy of a sequence needs a partial state of its own, made through the host.

        A window's shared cells are never used again, and a shared state forgets its rollback.
        """
        return bool(self.window or self.n_rollback)

    @property
    def mixes_widths(self) -> bool:
        """Whether one pass can take chunks of unequal width."""
        return self.unified and not self.recurrent

    @property
    def scratch(self) -> int | None:
        """The sequence through which a part of another is saved or loaded, if there is one."""
        return self.n_slots if self.n_spare else None


class Outputs(Protocol):
    """A step's rows of logits, in the order of its chunks. They last until the next launch."""

    @property
    def best(self) -> tuple[Ids, Logits] | None:
        """Each row's top tokens and their logits in any order, if a device has run top-k."""

    def row(self, index: int) -> Logits:
        """Return a whole row, which the caller may overwrite."""


class HostRows:
    """Outputs that lie whole in host memory."""

    best = None

    def __init__(self, rows: Logits | list[Logits]) -> None:
        self._rows = rows

    def row(self, index: int) -> Logits:
        row: Logits = self._rows[index]
        return row


class Memory(Protocol):
    """llama.cpp's KV cache, addressed by sequence id.

    A partial state is the part that cannot be truncated: a recurrent state or a sliding window.
    """

    def length(self, sequence: int) -> int: ...

    def clear(self, sequence: int) -> None: ...

    def truncate(self, sequence: int, n: int) -> bool:
        """Keep the first n tokens. Return False, with no change, if what they need is gone."""

    def roll_back(self, sequence: int, n: int) -> bool:
        """Drop the end of the last chunk, keeping n tokens in all.

        The chunk's first token must stay, and nothing may have run since the chunk did.
        """

    def rewind(self, sequence: int, n: int, partial_state: SavedState) -> bool:
        """Go back to the first n tokens, through a partial state that was saved there."""

    def share(self, source: int, target: int, start: int = -1, end: int = -1) -> None:
        """In a unified cache, add the source's cells to the target. A bound of -1 is open."""

    def snapshot(self, source: int, target: int) -> None:
        """Let the empty target share the source's partial state as it is now. Nothing is copied."""

    def drop_partial(self, sequence: int) -> bool:
        """Keep only the cells of full-attention layers. Return whether that could be done."""

    def cut(self, sequence: int, start: int, n: int) -> bool:
        """Drop n tokens from the middle and close the gap. Return whether that could be done."""

    def wait(self) -> None:
        """Wait until the launched step has written its cells, as any save or load must."""

    def size(self, sequence: int, *, partial: bool = False) -> int: ...

    def save(self, sequence: int, *, partial: bool = False) -> SavedState: ...

    def load(self, sequence: int, state: SavedState, *, partial: bool = False) -> bool:
        """Load a saved state. If llama.cpp cannot, empty the sequence and return False."""


class Runner(Protocol):
    """Something that decodes plans: a model, or its MTP head."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def cache(self) -> Memory: ...

    def launch(self, plan: Plan) -> None:
        """Start a plan. Its cells must be free, and only its last pass may have outputs."""

    def collect(self) -> Outputs:
        """Wait for the launched plan, and return its logits."""


class Decoder(Runner, Protocol):
    """A runner that can launch the next plan before it has given the outputs of the last."""

    @property
    def decodes_ahead(self) -> bool:
        """Whether llama.cpp can prepare a step while the last one runs and is yet to be read."""

    def launch_prompt_ahead(self, plan: Plan, read: Callable[[Outputs], object]) -> None:
        """Launch one pass of one prompt, with no outputs, if the engine decodes ahead.

        `read` gets the running plan's outputs, just before they are overwritten.
        """

    def launch_ahead(self, plan: Plan, pick: Callable[[Outputs], list[int]]) -> None:
        """Launch a plan whose tokens `pick` chooses from the running plan's outputs.

        It must have one token and one output a sequence, and the running plan's adapters.
        """


class Head(Runner, Protocol):
    """An MTP head. The hidden states that it returns last until their context launches again."""

    def set_states(self, states: list[States]) -> None:
        """Give the head a hidden state for each token of its next plan."""

    def model_states(self, n_tokens: int) -> States:
        """Return the hidden states of the model's last plan."""

    def head_states(self, n_tokens: int) -> States:
        """Return the hidden states of the head's last plan."""
