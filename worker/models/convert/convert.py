"""The converter's entry points, and the architectures and quants that it supports."""

from collections.abc import Callable
from pathlib import Path

from gguf import GGML_QUANT_VERSION

from worker.models.cache import FORMAT_VERSION
from worker.models.convert.bert import describe_bert
from worker.models.convert.config import Config, read_config
from worker.models.convert.idefics3 import describe_idefics3, describe_idefics3_projector
from worker.models.convert.llama import describe_llama
from worker.models.convert.writer import FILE_TYPES, Model, write_gguf
from worker.models.errors import ModelError
from worker.models.progress import progress_bar
from worker.models.source import Source, has_safetensors

# Each checks the small files before it opens the weights, so a refusal costs no long download.
ARCHITECTURES: dict[str, Callable[[Source, Config], Model]] = {
    "LlamaForCausalLM": describe_llama,
    "MistralForCausalLM": describe_llama,
    "Idefics3ForConditionalGeneration": describe_idefics3,
    "BertModel": describe_bert,
    "BertForMaskedLM": describe_bert,
    "BertForSequenceClassification": describe_bert,
}
PROJECTORS = {"Idefics3ForConditionalGeneration": describe_idefics3_projector}
# The quants that llama.cpp's quantiser makes without an importance matrix.
NATIVE_QUANTS = (
    "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0",
    "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "Q2_K",
)  # fmt: skip


def convert(source: Source, quant: str, target: Path) -> None:
    """Convert a checkpoint to the GGUF file `target`. An intermediate file may stay beside it."""
    if quant not in FILE_TYPES and quant not in NATIVE_QUANTS:
        choices = ", ".join([*FILE_TYPES, *NATIVE_QUANTS])
        raise ModelError(f"cannot convert {source.name} to {quant}: choose one of {choices}")
    model = _describe_model(source)
    model.metadata.update(
        {
            "general.type": "model",
            "general.name": Path(source.name).name.encode(errors="replace").decode(),
            "general.quantization_version": GGML_QUANT_VERSION,
            "slotpool.format_version": FORMAT_VERSION,
        }
    )
    if quant in FILE_TYPES:
        write_gguf(model, quant, target)
    else:
        unquantized = target.with_name("unquantized.gguf")
        write_gguf(model, model.lossless_type, unquantized)
        _quantize(unquantized, target, quant)


def convert_projector(source: Source, target: Path) -> None:
    """Convert a checkpoint's projector to F16. It is small, and sensitive to quantising."""
    config = read_config(source, "config.json")
    model = PROJECTORS[architecture_in(config)](source, config)
    model.metadata.update({"general.type": "mmproj", "slotpool.format_version": FORMAT_VERSION})
    write_gguf(model, "F16", target)


def architecture_in(config: Config) -> str:
    architectures = config.get("architectures", list[str]())
    return str(architectures[0]) if architectures else "unnamed"


def _describe_model(source: Source) -> Model:
    if not has_safetensors(source):
        raise ModelError(f"{source.name} has no GGUF or safetensors weights")
    config = read_config(source, "config.json")
    architecture = architecture_in(config)
    if architecture not in ARCHITECTURES:
        raise ModelError(
            f"cannot convert the {architecture} architecture of {source.name}: use a GGUF version "
            f"of it (those that convert are {', '.join(ARCHITECTURES)})"
        )
    if config.values.get("quantization_config"):
        raise ModelError(f"{source.name} is already quantised: use its original or a GGUF version")
    return ARCHITECTURES[architecture](source, config)


def _quantize(unquantized: Path, target: Path, quant: str) -> None:
    from worker.engine.quantize import QuantizeError, quantize  # Loads the native library.

    with progress_bar(desc=f"Quantising to {quant}", unit=" tensors", unit_scale=False) as bar:

        def show_progress(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        try:
            quantize(unquantized, target, quant, show_progress)
        except QuantizeError as error:
            raise ModelError(
                f"llama.cpp could not write {quant} to {target.parent.parent} ({error}): "
                "check the free space there, or use :Q8_0"
            ) from error
