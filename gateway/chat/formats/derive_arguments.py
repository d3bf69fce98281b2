"""Derive how a template writes arguments, by comparing calls that differ only in those."""

import re
from typing import Any

from gateway.chat.arguments import Arguments
from gateway.chat.arguments.gemma import GemmaArguments
from gateway.chat.arguments.json_object import JsonArguments
from gateway.chat.arguments.python import PythonArguments
from gateway.chat.arguments.tagged import CDATA_OPEN, TaggedArguments
from gateway.chat.formats.compare import atoms, common_end, common_start
from gateway.chat.samples import CALL, KEY, NAME, OTHER_KEY, OTHER_VALUE, VALUE, SampleRenderer

_NOTATIONS: tuple[Arguments, ...] = (JsonArguments(), GemmaArguments(), PythonArguments())
_OTHER_TYPES: tuple[Any, ...] = (1, 0.5, True, None, [1], {"a": 1})


def derive_arguments(samples: SampleRenderer) -> tuple[Arguments, re.Pattern[str]] | None:
    """Return the template's notation, and a regex that finds the arguments of a sample call."""
    rendered = _render_call(samples, CALL.arguments)
    for notation in _NOTATIONS:
        regex = _sample_regex(notation)
        if regex.search(rendered):
            return notation, regex
    tagged = _derive_tagged(samples)
    return (tagged, _sample_regex(tagged)) if tagged else None


def _render_call(samples: SampleRenderer, arguments: dict[str, Any]) -> str:
    """Return what the template writes after the name of a call with these arguments."""
    return samples.turn(samples.calling(CALL._replace(arguments=arguments))).rpartition(NAME)[2]


def _derive_tagged(samples: SampleRenderer) -> TaggedArguments | None:
    two = _render_call(samples, {KEY: VALUE, OTHER_KEY: OTHER_VALUE})
    found = re.match(f"(.*?){KEY}(.+?){VALUE}(.+?){OTHER_KEY}.+?{OTHER_VALUE}(.+)", two, re.DOTALL)
    if not found:
        return None
    before, inner, between, after = found.groups()
    before_key = common_end(before, between).lstrip()
    after_value = common_start(between.removesuffix(before_key), after).rstrip()
    end = "".join(atoms(after.removeprefix(after_value).lstrip())[:1])
    if not (before_key and after_value.strip() and end):
        return None
    padding = "\n" if inner.endswith("\n") and after_value.startswith("\n") else ""
    after_key, *rest = atoms(inner.removesuffix(padding))
    before_string = "".join(rest)
    after_value = after_value.removeprefix(padding)

    def label_of(value: Any) -> str:
        rendered = _render_call(samples, {KEY: value})
        element = rendered.partition(KEY + after_key)[2].partition(after_value)[0]
        return "".join(element.rpartition(rest[-1])[:2]) if rest else ""

    labels = dict.fromkeys(filter(None, map(label_of, _OTHER_TYPES)))
    return TaggedArguments(
        before_key,
        after_key,
        after_value,
        end,
        before_string,
        tuple(label for label in labels if label != before_string),
        padding,
        python=f"'{VALUE}'" in _render_call(samples, {KEY: [VALUE]}),
        cdata=CDATA_OPEN in _render_call(samples, {KEY: "<\n&"}),
    )


def _sample_regex(notation: Arguments) -> re.Pattern[str]:
    """Match either sample call's arguments in `notation`, with any quotes and whitespace."""
    written = notation.write(CALL.arguments)
    variable = {VALUE: f"(?:{VALUE}|{OTHER_VALUE})", '"': "[\"']"}
    parts = (variable.get(atom, re.escape(atom)) for atom in atoms(written) if not atom.isspace())
    return re.compile(r"\s*".join(parts))
