"""The built-in converter's entry points, and the architectures and quants that it supports.

It needs no torch. New architectures are left to llama.cpp's converter, in `models.upstream`.
"""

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


def is_built_in(source: Source) -> bool:
    """Whether a checkpoint is for this converter. It also reports a missing config.json."""
    if "config.json" not in source.files:
        return True
    config = read_config(source, "config.json")
    only_sentencepiece = "tokenizer.model" in source.files and "tokenizer.json" not in source.files
    if only_sentencepiece or config.values.get("quantization_config"):
        return False
    return architecture_in(config) in ARCHITECTURES


def check_request(source: Source, quant: str) -> None:
    """Raise ModelError for an unknown quant, or for a source with no weights to convert."""
    if quant not in FILE_TYPES and quant not in NATIVE_QUANTS:
        choices = ", ".join([*FILE_TYPES, *NATIVE_QUANTS])
        raise ModelError(f"cannot convert {source.name} to {quant}: choose one of {choices}")
    if not has_safetensors(source):
        raise ModelError(f"{source.name} has no GGUF or safetensors weights")


def convert(source: Source, quant: str, target: Path) -> None:
    """Convert a checkpoint to the GGUF file `target`. An intermediate file may stay beside it."""
    check_request(source, quant)
    config = read_config(source, "config.json")
    model = ARCHITECTURES[architecture_in(config)](source, config)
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
        quantize_file(unquantized, target, quant)


def convert_projector(source: Source, target: Path) -> None:
    """Convert a checkpoint's projector to F16. It is small, and sensitive to quantising."""
    config = read_config(source, "config.json")
    model = PROJECTORS[architecture_in(config)](source, config)
    model.metadata.update({"general.type": "mmproj", "slotpool.format_version": FORMAT_VERSION})
    write_gguf(model, "F16", target)


def architecture_in(config: Config) -> str:
    architectures = config.get("architectures", list[str]())
    return str(architectures[0]) if architectures else "unnamed"


def quantize_file(unquantized: Path, target: Path, quant: str) -> None:
    """Rewrite a GGUF file in one of NATIVE_QUANTS, with a progress bar."""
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
