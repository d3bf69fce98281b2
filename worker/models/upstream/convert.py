"""Converts a model or its projector with llama.cpp's converter, and explains any failure."""

import re
from collections.abc import Callable
from pathlib import Path

from protocol.launch.engine import find_engine
from worker.models.convert.config import read_config
from worker.models.convert.convert import architecture_in, check_request, quantize_file
from worker.models.convert.writer import FILE_TYPES
from worker.models.errors import ModelError
from worker.models.gguf_file import read_part
from worker.models.progress import progress_bar
from worker.models.source import Folder, Source
from worker.models.upstream.extra import has_extra, install_command
from worker.models.upstream.process import run_converter
from worker.models.upstream.staging import digest_small_files, stage_small_files, stage_weights

_UNKNOWN_ARCHITECTURE = re.compile(r"Model (\S+) is not supported")
_UNKNOWN_TOKENIZER = "pre-tokenizer was not recognized"
_DENSE_MODULE = re.compile(r"\d+_Dense/config\.json")
_NEWER_ENGINE = 'try a newer llama.cpp, with --engine "$(slotpool-engine master)"'


class UnknownModelError(ModelError):
    """The converter does not know a checkpoint's architecture or its tokenizer."""


def key_inputs(source: Source) -> tuple[str, ...]:
    """Return what a converted file depends on, apart from its quant.

    That includes the engine, since a new architecture's tensors and keys often change between
    versions of llama.cpp. The versions of torch and transformers do not count, so that a file
    is still served after they are removed.
    """
    return source.revision, digest_small_files(source), find_engine().source


def may_have_projector(source: Source) -> bool:
    """Whether a checkpoint shows signs of an image or audio encoder."""
    keys = read_config(source, "config.json").values
    has_encoder = any(re.fullmatch(r"(vision|audio)\w*_config", key) for key in keys)
    return has_encoder or any(file.endswith("processor_config.json") for file in source.files)


def convert(source: Source, quant: str, target: Path) -> None:
    """Convert a checkpoint to the GGUF file `target`. Other files may stay beside it."""
    check_request(source, quant)
    conversion = _Conversion(source, target.parent)
    if not isinstance(source, Folder):
        conversion.try_without_weights()
    has_dense = any(map(_DENSE_MODULE.fullmatch, source.files))
    flags = ["--sentence-transformers-dense-modules"] if has_dense else []
    written = conversion.write(_outtype(source, quant), *flags)
    if has_dense and not any(name.startswith("dense") for name in read_part(written).tensor_names):
        raise ModelError(
            f"llama.cpp's converter drops the Dense module of {source.name}, so its embeddings"
            " would be wrong: choose a model without one"
        )
    if quant in FILE_TYPES:
        written.replace(target)
    else:
        quantize_file(written, target, quant)


def convert_projector(source: Source, target: Path) -> None:
    """Convert a checkpoint's projector to F16. Raise UnknownModelError if the converter cannot."""
    _Conversion(source, target.parent).write("f16", "--mmproj").replace(target)


def _outtype(source: Source, quant: str) -> str:
    """Return the type for the converter to write: the quant, or else the quantizer's input."""
    if quant in FILE_TYPES:
        return quant.lower()
    # "auto" picks F16 or BF16, but would keep FP8 weights, which the quantizer does not take.
    is_quantized = read_config(source, "config.json").values.get("quantization_config")
    return "bf16" if is_quantized else "auto"


class _Conversion:
    """Runs of the converter on one checkpoint, which is staged in a scratch folder."""

    def __init__(self, source: Source, scratch: Path) -> None:
        self._source = source
        self._scratch = scratch
        self._script = _find_converter(source)
        # The converter takes the model's name from its folder's.
        name = re.sub(r"[^\w.-]", "_", Path(source.name).name, flags=re.ASCII).strip(".")
        self._folder = scratch / "checkpoint" / (name or "model")
        self._output = scratch / "converted.gguf"
        stage_small_files(source, self._folder)

    def try_without_weights(self) -> None:
        """Refuse what the converter does not know. Other failures may be for lack of weights."""
        reason = self._run(["--vocab-only"], lambda _: None)
        self._output.unlink(missing_ok=True)
        if reason and isinstance(error := self._explain(reason), UnknownModelError):
            raise error

    def write(self, outtype: str, *flags: str) -> Path:
        """Fetch the weights, convert them, and return the complete file."""
        stage_weights(self._source, self._folder)
        with progress_bar(
            desc="Converting with llama.cpp",
            total=100,
            bar_format="{l_bar}{bar}| [{elapsed}<{remaining}]",
        ) as bar:

            def show_progress(percent: int) -> None:
                bar.update(percent - bar.n)

            reason = self._run(["--outtype", outtype, *flags], show_progress)
        if reason:
            raise self._explain(reason)
        try:
            read_part(self._output)
        except ModelError as error:
            raise self._explain("it wrote no complete file") from error
        return self._output

    def _run(self, flags: list[str], progress: Callable[[int], None]) -> str | None:
        command = [str(self._script), str(self._folder), "--outfile", str(self._output), *flags]
        origin = self._source.fetch("config.json").parent
        return run_converter(command, origin, self._scratch, progress)

    def _explain(self, reason: str) -> ModelError:
        name = self._source.name
        converter = f"the converter of llama.cpp {find_engine().commit}"
        if match := _UNKNOWN_ARCHITECTURE.search(reason):
            return UnknownModelError(
                f"{converter} does not know the {match[1]} architecture of {name}: {_NEWER_ENGINE}"
            )
        if _UNKNOWN_TOKENIZER in reason:
            return UnknownModelError(
                f"{converter} does not know the tokenizer of {name}: {_NEWER_ENGINE}"
            )
        if re.search(r"OSError: (No space|Disk quota|File too large|\d+ requested)", reason):
            advice = "set SLOTPOOL_CACHE to a folder with room for the model"
        elif self._has_own_tokenizer():
            advice = "its tokenizer is its own code, which is never run, so use a GGUF version"
        else:
            advice = f"use a GGUF version of it, or {_NEWER_ENGINE}"
        return ModelError(f"{converter} failed on {name}: {reason}; {advice}")

    def _has_own_tokenizer(self) -> bool:
        config = read_config(self._source, "tokenizer_config.json", optional=True)
        return "auto_map" in config.values and "tokenizer.json" not in self._source.files


def _find_converter(source: Source) -> Path:
    """Return the converter's script. Raise ModelError if it is missing, or cannot run."""
    architecture = architecture_in(read_config(source, "config.json"))
    need = f"{source.name} ({architecture}) needs llama.cpp's converter"
    engine = find_engine()
    if not engine.converter.is_file():
        raise ModelError(
            f"{need}, which the engine {engine.path} lacks: use a GGUF version of the model,"
            f" or {_NEWER_ENGINE}"
        )
    if not has_extra():
        raise ModelError(
            f"{need}: use a GGUF version of the model, or add the convert extra with:"
            f" {install_command()}"
        )
    return engine.converter
