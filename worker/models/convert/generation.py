"""What a checkpoint says about prompting it: chat templates and sampling defaults."""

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
        ours: generation.get(theirs, 0.0)
        for theirs, ours in SAMPLING_KEYS.items()
        if generation.values.get(theirs) is not None
    }
    if generation.get("top_k", 0) > 0:
        metadata["general.sampling.top_k"] = generation.count("top_k")
    return metadata


def chat_templates(source: Source) -> Metadata:
    templates = _templates_in_files(source) or _templates_in_config(source)
    return {
        "tokenizer.chat_template" + ("" if name == "default" else f".{name}"): template
        for name, template in templates.items()
        if template
    }


def _templates_in_files(source: Source) -> dict[str, str]:
    templates = {}
    if "chat_template.json" in source.files:  # a processor's, which outranks its tokenizer's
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
        raise config.refuse("chat_template", "text, or a list of names and templates") from error
