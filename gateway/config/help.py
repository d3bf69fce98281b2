"""Builds the text of --help from the declared flags."""

import textwrap
from collections.abc import Iterable, Iterator
from enum import Enum

from gateway.config.flag_presets import PRESETS
from gateway.config.inert import INERT_FLAGS
from protocol.options import OptionField
from protocol.params import RANDOM_SEED

_WIDTH = 100
_HEADINGS = {  # by the flag that opens each section
    "-m": "Model",
    "--workers": "Workers and devices",
    "-c": "Context and cache",
    "--spec-type": "Speculative decoding",
    "--lora": "Adapters",
    "--rope-scaling": "RoPE",
    "-lm": "Loading weights",
    "--config": "Server",
    "--connect": "Link to the gateway",
    "--api-key": "Access",
    "--max-queue": "Queue and timeouts",
    "--no-slots": "Routes",
    "--listen-workers": "Workers on other hosts",
    "--tags": "Chats and replies",
    "-s": "Defaults for requests",
    "-v": "Log",
}


def help_text(fields: Iterable[OptionField]) -> str:
    lines = [line for field in fields if field.option.spellings for line in _describe_field(field)]
    inert = ", ".join(flag for flag in INERT_FLAGS if flag.startswith("--"))
    lines += ["", "Models for editor plug-ins, on port 8012:", _wrap(", ".join(PRESETS), 2)]
    lines += ["", "Accepted, and changing nothing here:", _wrap(inert, 2)]
    return "\n".join([*lines, "", "-h, --help and --version print and exit."])


def _describe_field(field: OptionField) -> Iterator[str]:
    option = field.option
    if heading := _HEADINGS.get(option.spellings[0]):
        yield f"\n{heading}:"
    usages = []
    if flags := f"{option.flags} {option.negations}".split():
        usages.append(", ".join(flags) + _placeholder(field))
    if option.file_flags:
        usages.append(f"{', '.join(option.file_flags.split())} FILE")
    yield f"  {'; '.join(usages)}"
    notes = "; ".join(filter(None, (_describe_default(field), option.env)))
    yield _wrap(f"{option.help} ({notes})" if notes else option.help, 8)


def _placeholder(field: OptionField) -> str:
    kind = field.plain_type
    if field.is_switch:
        return ""
    if isinstance(kind, type) and issubclass(kind, Enum):
        return " " + "|".join(member.value for member in kind)
    if field.option.is_path:
        return " PATH"
    return " N" if kind in (int, float) else " VALUE"


def _describe_default(field: OptionField) -> str:
    if field.option.parse or field.default in (None, "", 0, -1, RANDOM_SEED):
        return ""
    return "on by default" if field.default is True else f"default {field.default}"


def _wrap(text: str, indent: int) -> str:
    lines = textwrap.fill(text, _WIDTH - indent, break_on_hyphens=False)
    return textwrap.indent(lines, " " * indent)
