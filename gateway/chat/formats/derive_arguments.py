"""How a template writes arguments, found by comparing calls that differ only in those."""

import re
from typing import Any

from gateway.chat.arguments import Arguments
from gateway.chat.arguments.gemma import GemmaArguments
from gateway.chat.arguments.plain import JsonArguments
from gateway.chat.arguments.python import PythonArguments
from gateway.chat.arguments.tagged import CDATA_OPEN, TaggedArguments
from gateway.chat.formats.atoms import atoms, common_end, common_start
from gateway.chat.samples import CALL, KEY, NAME, OTHER_KEY, OTHER_VALUE, VALUE, Samples

_NOTATIONS: tuple[Arguments, ...] = (JsonArguments(), GemmaArguments(), PythonArguments())
_OTHER_TYPES: tuple[Any, ...] = (1, 0.5, True, None, [1], {"a": 1})


def derive_arguments(samples: Samples) -> tuple[Arguments, re.Pattern[str]] | None:
    """With a pattern that finds the arguments of a sample call."""

    def written(arguments: dict[str, Any]) -> str:
        return samples.turn(samples.asking(CALL._replace(arguments=arguments))).rpartition(NAME)[2]

    one = written(CALL.arguments)
    for notation in _NOTATIONS:
        if (finder := _finder(notation.write(CALL.arguments))).search(one):
            return notation, finder
    two = written({KEY: VALUE, OTHER_KEY: OTHER_VALUE})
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
    before_string, after_value = "".join(rest), after_value.removeprefix(padding)

    def before_value(value: Any) -> str:
        element = written({KEY: value}).partition(KEY + after_key)[2].partition(after_value)[0]
        return "".join(element.rpartition(rest[-1])[:2]) if rest else ""

    before_others = dict.fromkeys(filter(None, map(before_value, _OTHER_TYPES)))
    arguments = TaggedArguments(
        before_key,
        after_key,
        after_value,
        end,
        before_string,
        tuple(text for text in before_others if text != before_string),
        padding,
        python=f"'{VALUE}'" in written({KEY: [VALUE]}),
        cdata=CDATA_OPEN in written({KEY: "<\n&"}),
    )
    return arguments, _finder(arguments.write(CALL.arguments))


def _finder(written: str) -> re.Pattern[str]:
    spelled = {VALUE: f"(?:{VALUE}|{OTHER_VALUE})", '"': "[\"']"}
    parts = (spelled.get(atom, re.escape(atom)) for atom in atoms(written) if not atom.isspace())
    return re.compile(r"\s*".join(parts))
