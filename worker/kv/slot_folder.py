"""Save a slot under --slot-save-path, and bring it back."""

from collections.abc import Callable
from pathlib import Path

from protocol.launch.spec import WorkerSpec
from protocol.media import spans_in
from protocol.model import NO_TOKEN, ModelInfo
from protocol.results import SlotRestored, SlotSaved
from protocol.tasks import Scales, SlotRestore, SlotSave
from protocol.tokens import count, unpack
from worker.kv import slotfile
from worker.kv.manager import KvManager
from worker.kv.slotfile import SlotFile
from worker.models.digests import Digests
from worker.scheduling.sequence import CacheKey, Sequence, token_array

_NAME_BYTES = 255
_CACHE_SETTINGS = ("cache_type_k", "cache_type_v", "flash_attention", "swa_full")
LOGIT_SETTINGS = (
    "metadata_overrides", "rope_scaling", "rope_scale", "rope_freq_base", "rope_freq_scale",
    "yarn_orig_ctx", "yarn_ext_factor", "yarn_attn_factor", "yarn_beta_slow", "yarn_beta_fast",
)  # fmt: skip
"""The settings with which the same weights are another model."""


def describe_cache_layout(spec: WorkerSpec, info: ModelInfo) -> str:
    """Describe the build and settings that a worker must have to use this one's saved states."""
    n_streams = 1 if spec.sizes.unified else spec.sizes.n_slots
    settings = [str(getattr(spec.settings, name)) for name in _CACHE_SETTINGS + LOGIT_SETTINGS]
    return " ".join([info.build, str(n_streams), *settings])


class SlotFolder:
    """The folder of slot files.

    Its methods raise ValueError for a bad name or file, and then leave the slot as it was.
    """

    def __init__(
        self,
        kv: KvManager,
        info: ModelInfo,
        spec: WorkerSpec,
        digests: Digests,
        check_weights: Callable[[], None],
    ) -> None:
        self._kv = kv
        self._info = info
        self._digests = digests
        self._check_weights = check_weights
        self._adapters = [adapter.fingerprint for adapter in info.adapters]
        self._folder = Path(spec.settings.slot_save_path).resolve()
        self._layout = describe_cache_layout(spec, info)

    def save(self, task: SlotSave) -> Callable[[], SlotSaved]:
        """Copy a slot's state. Return a call that hashes and writes it, on any thread."""
        path = self._path(task.filename)
        held = self._kv.slots[task.slot] or Sequence(0, task.slot, token_array())
        scales, salt = held.key
        n = held.n_computed
        # A shifted cache still depends on the dropped tokens, so only the tokens are saved.
        is_shifted = held.cut_at is not None
        adapters = zip(self._adapters, scales, strict=False)
        content = SlotFile(
            fingerprint=self._info.fingerprint,
            layout="" if is_shifted else self._layout_for(scales) + self._digests.projector,
            tokens=held.tokens.tobytes(),
            adapters=tuple((fingerprint, scale) for fingerprint, scale in adapters if scale),
            salt=salt,
            state=self._kv.save(task.slot) if n and not is_shifted else b"",
        )

        def write() -> SlotSaved:
            if not slotfile.may_replace(path):
                problem = "exists, and is no slot file; choose another name, or delete it"
                raise ValueError(f"the file {task.filename!r} {problem}")
            self._check_weights()
            return SlotSaved(task.id, n, slotfile.write(path, content))

        return write

    def read(self, task: SlotRestore) -> Callable[[], SlotRestored]:
        """Read and check a file, on any thread. Return a call that restores it, on the loop."""
        path = self._path(task.filename)
        try:
            if not path.is_file():
                raise ValueError("does not exist")
            data = path.read_bytes()
            content = slotfile.parse(data)
            self._check(content)
            has_owner = content.salt.startswith("\0")
            salt = content.salt if has_owner else task.salt_prefix + content.salt
            key = CacheKey(self._scales(content), salt)
            is_usable = self._has_usable_state(content, key.scales, path.stat().st_mtime)
        except ValueError as error:
            raise ValueError(f"the slot file {task.filename!r} {error}") from None

        def restore() -> SlotRestored:
            self._kv.vacate(task.slot)
            sequence = Sequence(task.id, task.slot, token_array(content.tokens), key)
            loaded = not content.tokens
            if content.tokens and is_usable:
                loaded = self._kv.restore(sequence, memoryview(content.state))
            return SlotRestored(task.id, content.tokens, key.scales, key.salt, len(data), loaded)

        return restore

    def _layout_for(self, scales: Scales) -> str:
        """Return what a state depends on. The projector's digest follows it in a file."""
        pairs = zip(self._digests.adapters, scales, strict=False)
        applied = sorted(digest for digest, scale in pairs if scale)
        return " ".join([self._layout, self._digests.weights, *applied, "projector "])

    def _has_usable_state(self, content: SlotFile, scales: Scales, saved_at: float) -> bool:
        """Whether this worker can load a file's state. If not, its tokens are computed again."""
        if content.layout == self._layout:  # release 0.1 noted no digests
            return saved_at > self._digests.changed_at
        layout = self._layout_for(scales)
        projector = self._digests.projector
        if projector and any(spans_in(content.tokens)):
            return content.layout == layout + projector
        return content.layout.startswith(layout)

    def _check(self, content: SlotFile) -> None:
        if content.fingerprint != self._info.fingerprint:
            raise ValueError("was saved from another model")
        n = count(content.tokens)
        if n >= self._info.n_ctx:
            raise ValueError(
                f"holds {n} tokens, and a slot here has room for {self._info.n_ctx - 1}"
            )
        n_vocab = self._info.vocabulary.size
        if any(token == NO_TOKEN or token >= n_vocab for token in unpack(content.tokens)):
            raise ValueError("holds a token id that is outside the vocabulary")

    def _scales(self, content: SlotFile) -> Scales:
        """Return a file's LoRA scales, in the order of this worker's adapters."""
        saved = dict(content.adapters)
        scales = tuple(saved.pop(fingerprint, 0.0) for fingerprint in self._adapters)
        if saved:
            raise ValueError("was saved with a LoRA adapter that is not loaded")
        return scales

    def _path(self, name: str) -> Path:
        if not self._info.saves_slots:
            raise ValueError("this slot's worker was started without --slot-save-path")
        path = self._folder / name
        is_plain = (
            name.isprintable() and not set(name) & {"/", "\\"} and len(name.encode()) <= _NAME_BYTES
        )
        if not is_plain or path.resolve().parent != self._folder or path.is_dir():
            raise ValueError(
                f"Invalid filename {name[:80]!r}: give a plain file name, with no folder"
            )
        return path
