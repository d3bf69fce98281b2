"""Converts a checkpoint's chat templates and sampling defaults to GGUF metadata."""

from pathlib import PurePosixPath

from worker.models.convert.config import Config, read_config, read_text
from worker.models.convert.writer import Metadata
from worker.models.source import Source

SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}


def sampling_defaults(generation: Config) -> Metadata:
    metadata: Metadata = {
        gguf_key: generation.get(hf_key, 0.0)
        for hf_key, gguf_key in SAMPLING_KEYS.items()
        if generation.values.get(hf_key) is not None
    }
    if generation.get("top_k", 0) > 0:
        metadata["general.sampling.top_k"] = generation.positive_int("top_k")
    return metadata


def chat_templates(source: Source) -> Metadata:
    templates = _templates_in_files(source) or _templates_in_config(source)
    metadata: Metadata = {}
    for name, template in templates.items():
        if template:
            suffix = "" if name == "default" else f".{name}"
            metadata[f"tokenizer.chat_template{suffix}"] = template
    return metadata


def _templates_in_files(source: Source) -> dict[str, str]:
    templates = {}
    if "chat_template.json" in source.files:  # A processor's template outranks its tokenizer's.
        templates["default"] = read_config(source, "chat_template.json").get("chat_template", "")
    for path in map(PurePosixPath, source.files):
        if str(path) == "chat_template.jinja":
            templates["default"] = read_text(source, str(path))
        elif path.match("additional_chat_templates/*.jinja"):
            templates[path.stem] = read_text(source, str(path))
    return templates


def _templates_in_config(source: Source) -> dict[str, str]:
    config = read_config(source, "tokenizer_config.json", optional=True)
    entries = config.values.get("chat_template")
    if not isinstance(entries, list):
        return {"default": config.get("chat_template", "")}
    try:
        return {str(entry["name"]): str(entry["template"]) for entry in entries}
    except (KeyError, TypeError) as error:
        raise config.error("chat_template", "text, or a list of names and templates") from error
