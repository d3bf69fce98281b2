"""Check JSON against a schema. Only a fork may do so, as a client's pattern can run for ever."""

import json
import re
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError, validators
from jsonschema.exceptions import best_match

_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])


def check_value(schema: str, text: str) -> None:
    """Raise ValueError with the place and the keyword that the JSON text breaks."""
    try:
        value = json.loads(text, parse_float=Decimal)  # as a float, 0.3 is no multiple of 0.1
    except ValueError:
        raise ValueError("it is not JSON") from None
    validator = _Validator(json.loads(schema, parse_float=Decimal), format_checker=_FORMATS)
    try:
        error = best_match(validator.iter_errors(value))
    except (re.error, ArithmeticError, RecursionError):  # the schema is beyond this check
        return
    if error:
        problem = textwrap.shorten(error.message, 200)
        raise ValueError(f'"{error.validator}" fails at {error.json_path[:200]}: {problem}')


def _check_pattern(
    _validator: Any, pattern: str, value: Any, _schema: Any
) -> Iterator[ValidationError]:
    """Check `pattern` with ASCII \\d and \\w, as JavaScript does.

    A pattern that Python cannot read is left to the grammar.
    """
    with suppress(re.error, ValueError):
        if isinstance(value, str) and not re.search(pattern, value, re.ASCII):
            yield ValidationError(f"{value!r} does not match {pattern!r}")


_Validator = validators.extend(Draft202012Validator, {"pattern": _check_pattern})  # type: ignore[no-untyped-call]
