"""The ways in which a request constrains its answer: OpenAI's, llama-server's, vLLM's, SGLang's."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import BeforeValidator, Field, field_validator

from gateway.chat.conversation import Expression
from gateway.generation import expressions
from gateway.generation.body import GenerationBody
from gateway.generation.catalog import ServedModel
from gateway.http.body import Body
from gateway.http.errors import invalid
from gateway.http.json_limits import check_json


def _parsed(value: Any) -> Any:
    """Clients of vLLM and SGLang send JSON as text too."""
    if not isinstance(value, str):
        return value
    check_json([value], "JSON given as text")
    return orjson.loads(value) if value.strip() else None


def _any_parameters(value: Any) -> Any:
    """What is no schema says nothing of the arguments. PHP writes an empty object as a list."""
    try:
        value = _parsed(value)
    except ValueError:
        return {}
    return value if isinstance(value, dict | None) else {}


Schema = dict[str, Any] | bool
SchemaOrText = Annotated[Schema | None, BeforeValidator(_parsed)]
ToolSchema = Annotated[dict[str, Any] | None, BeforeValidator(_any_parameters)]
StructuralTag = Annotated[dict[str, Any] | None, BeforeValidator(_parsed)]
Choices = list[str | int] | None

ANY_OBJECT: Schema = {"type": "object"}
_FIXED_WHITESPACE = "it is not supported; JSON has a space or an indent between its tokens, or none"


class Wanted(NamedTuple):
    """Under the names that a `Conversation` has for them."""

    schema: Schema | Expression | None
    schema_field: str
    strict: bool = False


class NamedSchema(Body):
    value: SchemaOrText = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: list[Any] | None = None
    triggers: list[Any] | None = None

    def wanted(self, field: str, *, wraps: bool = False) -> Iterator[Wanted]:
        """A misplaced schema is refused. Of two, the wrapped one counts, as in llama-server."""
        if self.type == "structural_tag":
            yield from _tag({"structures": self.structures, "triggers": self.triggers}, field)
            return
        wrapper = self.json_schema
        schema = wrapper.value if wrapper else self.value
        if schema is None and (wrapper or self.type == "json_schema"):
            place = "json_schema.schema" if wrapper or wraps else "schema"
            raise invalid(f"{field}.{place}", "Field required")
        if self.type == "text" and schema is not None:
            raise invalid(f"{field}.type", "with a schema it must be json_schema")
        if self.type != "text":
            any_object = schema in (None, {}) and self.type == "json_object"
            strict = self.strict or bool(wrapper and wrapper.strict)
            yield Wanted(ANY_OBJECT if any_object else schema, field, strict)


class StructuredOutputs(Body):
    value: SchemaOrText = Field(None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: Choices = None
    grammar: str = ""
    structural_tag: StructuralTag = None
    whitespace_pattern: str = ""
    disable_any_whitespace: bool = False


class GuidedBody(GenerationBody):
    guided_json: SchemaOrText = None
    guided_regex: str = ""
    guided_choice: Choices = None
    guided_grammar: str = ""
    guided_whitespace_pattern: str = ""
    structured_outputs: StructuredOutputs | None = None
    structural_tag: StructuralTag = None
    regex: str = ""
    ebnf: str = ""

    def wanted(self, served: ServedModel, *own: Wanted) -> Wanted:
        """The one constraint among the dialect's `own` and these fields, or else --json-schema."""
        first, *others = [*own, *self._guided()] or [Wanted(None, "response_format")]
        for other in others:
            if other.schema != first.schema:
                raise invalid(
                    other.schema_field, f"it cannot be combined with {first.schema_field}"
                )
        if first.schema is None:
            return first._replace(schema=self.default_schema(served))
        return first._replace(strict=any(each.strict for each in (first, *others)))

    def _guided(self) -> Iterator[Wanted]:
        if self.guided_whitespace_pattern:
            raise invalid("guided_whitespace_pattern", _FIXED_WHITESPACE)
        yield from _schema(self.guided_json, "guided_json")
        yield from _choices(self.guided_choice, "guided_choice")
        yield from _tag(self.structural_tag, "structural_tag")
        for field in ("guided_regex", "regex"):
            yield from _text(expressions.of_regex, getattr(self, field), field)
        for field in ("guided_grammar", "ebnf"):
            if (text := getattr(self, field)) != self.grammar:  # front ends send it in every name
                yield from _text(expressions.of_grammar, text, field)
        if outputs := self.structured_outputs:
            yield from _structured(outputs, "structured_outputs")


class FormatBody(GuidedBody):
    json_schema: SchemaOrText = None
    response_format: ResponseFormat | None = None

    @field_validator("response_format", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: Any) -> Any:
        return value or None

    def constraint(self, served: ServedModel) -> Wanted:
        format = self.response_format
        asked = format.wanted("response_format", wraps=True) if format else ()
        return self.wanted(served, *asked, *_schema(self.json_schema, "json_schema"))


def _structured(outputs: StructuredOutputs, field: str) -> Iterator[Wanted]:
    for name in ("whitespace_pattern", "disable_any_whitespace"):
        if getattr(outputs, name):
            raise invalid(f"{field}.{name}", _FIXED_WHITESPACE)
    yield from _schema(outputs.value, f"{field}.json")
    yield from _schema(ANY_OBJECT if outputs.json_object else None, f"{field}.json_object")
    yield from _choices(outputs.choice, f"{field}.choice")
    yield from _tag(outputs.structural_tag, f"{field}.structural_tag")
    yield from _text(expressions.of_regex, outputs.regex, f"{field}.regex")
    yield from _text(expressions.of_grammar, outputs.grammar, f"{field}.grammar")


def _schema(schema: Schema | None, field: str) -> list[Wanted]:
    return [] if schema is None else [Wanted(schema, field)]


def _choices(choices: Choices, field: str) -> list[Wanted]:
    if choices is None:
        return []
    return _made(lambda: expressions.of_choices([*map(str, choices)]), field)


def _tag(tag: dict[str, Any] | None, field: str) -> list[Wanted]:
    return _made(lambda: expressions.of_structural_tag(tag, field), field) if tag else []


def _text(convert: Callable[[str], Expression], text: str, field: str) -> list[Wanted]:
    return _made(lambda: convert(text), field) if text else []


def _made(make: Callable[[], Expression], field: str) -> list[Wanted]:
    try:
        return [Wanted(make(), field)]
    except ValueError as error:
        raise invalid(field, str(error)) from None
    except RecursionError:
        raise invalid(field, "it is nested too deeply") from None
