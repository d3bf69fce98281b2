"""An entry's label, which says what model made it, and the adoption of release 0.1's entries.

    FINGERPRINT NAME             written by this release, for the model served under NAME
    FINGERPRINT                  written by release 0.1
    FINGERPRINT:DIGEST           written by 0.1, and since found to be that of these very files

Release 0.1 named entries by the header's fingerprint, which other weights may have too. The names
cannot be made anew, as they hash salts that are not stored. So such an entry keeps its name, and is
read only once it has been adopted.
"""

from pathlib import Path
from typing import NamedTuple

from worker.kv.disk import Files
from worker.kv.store import Store
from worker.kv.store_index import Row
from worker.models.digests import Digests


class Labels(NamedTuple):
    """The labels of one worker's model."""

    fingerprint: str  # of the weights' header
    name: str  # under which the model is served
    digests: Digests

    @property
    def written(self) -> str:
        """The label of the entries that this worker writes."""
        return f"{self.fingerprint} {self.name}"

    @property
    def adopted(self) -> str:
        """The label of the entries of release 0.1 that were made from this worker's files."""
        return f"{self.fingerprint}:{self.digests.combined}"

    def may_read(self, row: Row) -> bool:
        """Whether an entry whose name this worker has asked for was made from its files."""
        return " " in row.label or row.label == self.adopted

    def is_of_model(self, label: str) -> bool:
        """Whether a label is of these weights, or of others that were served under this name."""
        return label.startswith(self.fingerprint) or label.partition(" ")[2] == self.name


def adopt_entries(folder: str, labels: Labels, store: Store) -> None:
    """Adopt 0.1's entries that were written after the model's files last changed.

    An entry that goes on from one in doubt was computed from it, and is in doubt too.
    """
    files = Files(Path(folder))
    in_doubt: set[bytes] = set()
    adopted: list[Row] = []
    for row in store.index.with_label(labels.fingerprint):
        is_newer = _written_at(files.path(row.place)) > labels.digests.changed_at
        if is_newer and row.entry.parent not in in_doubt:
            adopted.append(row)
        else:
            in_doubt.add(row.entry.name)
    if adopted:
        store.index.relabel(adopted, labels.adopted)


def _written_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0
