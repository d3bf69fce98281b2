"""The fields that constrain an answer: those of OpenAI, llama-server, vLLM and SGLang."""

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


def _parse_if_text(value: Any) -> Any:
    """Parse a value that is JSON text, as clients of vLLM and SGLang may send it."""
    if not isinstance(value, str):
        return value
    check_json([value], "JSON given as text")
    return orjson.loads(value) if value.strip() else None


def _read_tool_schema(value: Any) -> Any:
    """Read a tool's schema. A value that is no object, such as PHP's `[]`, allows any arguments."""
    try:
        value = _parse_if_text(value)
    except ValueError:
        return {}
    return value if isinstance(value, dict | None) else {}


Schema = dict[str, Any] | bool
SchemaOrText = Annotated[Schema | None, BeforeValidator(_parse_if_text)]
ToolSchema = Annotated[dict[str, Any] | None, BeforeValidator(_read_tool_schema)]
StructuralTag = Annotated[dict[str, Any] | None, BeforeValidator(_parse_if_text)]
Choices = list[str | int] | None

ANY_OBJECT: Schema = {"type": "object"}
_FIXED_WHITESPACE = "it is not supported; JSON has a space or an indent between its tokens, or none"


class AnswerConstraint(NamedTuple):
    """A constraint on the answer, and the field that asked for it, named as in `Conversation`."""

    schema: Schema | Expression | None
    schema_field: str
    strict: bool = False


class NamedSchema(Body):
    """The `json_schema` object of a response format."""

    value: SchemaOrText = Field(None, alias="schema")
    strict: bool = False


class ResponseFormat(NamedSchema):
    """OpenAI's `response_format`, or the `text.format` of a Responses request."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    structures: list[Any] | None = None
    triggers: list[Any] | None = None

    def constraints(self, field: str, *, wraps: bool = False) -> Iterator[AnswerConstraint]:
        """Yield the constraint, if any. `wraps` says that the schema belongs in `json_schema`.

        A misplaced schema is refused. Of two, the wrapped one counts, as in llama-server.
        """
        if self.type == "structural_tag":
            yield from _read_tag({"structures": self.structures, "triggers": self.triggers}, field)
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
            yield AnswerConstraint(ANY_OBJECT if any_object else schema, field, strict)


class StructuredOutputs(Body):
    """vLLM's `structured_outputs`."""

    value: SchemaOrText = Field(None, alias="json")
    json_object: bool = False
    regex: str = ""
    choice: Choices = None
    grammar: str = ""
    structural_tag: StructuralTag = None
    whitespace_pattern: str = ""
    disable_any_whitespace: bool = False


class GuidedBody(GenerationBody):
    """A body with the constraint fields of vLLM and SGLang."""

    guided_json: SchemaOrText = None
    guided_regex: str = ""
    guided_choice: Choices = None
    guided_grammar: str = ""
    guided_whitespace_pattern: str = ""
    structured_outputs: StructuredOutputs | None = None
    structural_tag: StructuralTag = None
    regex: str = ""
    ebnf: str = ""

    def resolve_constraint(
        self, served: ServedModel, *of_dialect: AnswerConstraint
    ) -> AnswerConstraint:
        """Return the one constraint among the dialect's and these fields, or else --json-schema."""
        first, *others = [*of_dialect, *self._guided_constraints()] or [
            AnswerConstraint(None, "response_format")
        ]
        for other in others:
            if other.schema != first.schema:
                problem = f"it cannot be combined with {first.schema_field}"
                raise invalid(other.schema_field, problem)
        if first.schema is None:
            return first._replace(schema=self.default_schema(served))
        return first._replace(strict=any(each.strict for each in (first, *others)))

    def _guided_constraints(self) -> Iterator[AnswerConstraint]:
        if self.guided_whitespace_pattern:
            raise invalid("guided_whitespace_pattern", _FIXED_WHITESPACE)
        yield from _read_schema(self.guided_json, "guided_json")
        yield from _read_choices(self.guided_choice, "guided_choice")
        yield from _read_tag(self.structural_tag, "structural_tag")
        for field in ("guided_regex", "regex"):
            yield from _read_text(expressions.from_regex, getattr(self, field), field)
        for field in ("guided_grammar", "ebnf"):
            if (text := getattr(self, field)) != self.grammar:  # front ends send it in every name
                yield from _read_text(expressions.from_grammar, text, field)
        if outputs := self.structured_outputs:
            yield from _read_structured(outputs, "structured_outputs")


class FormatBody(GuidedBody):
    """A body that also has OpenAI's `response_format` and llama-server's `json_schema`."""

    json_schema: SchemaOrText = None
    response_format: ResponseFormat | None = None

    @field_validator("response_format", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: Any) -> Any:
        return value or None

    def constraint(self, served: ServedModel) -> AnswerConstraint:
        format = self.response_format
        asked = format.constraints("response_format", wraps=True) if format else ()
        return self.resolve_constraint(
            served, *asked, *_read_schema(self.json_schema, "json_schema")
        )


def _read_structured(outputs: StructuredOutputs, field: str) -> Iterator[AnswerConstraint]:
    for name in ("whitespace_pattern", "disable_any_whitespace"):
        if getattr(outputs, name):
            raise invalid(f"{field}.{name}", _FIXED_WHITESPACE)
    yield from _read_schema(outputs.value, f"{field}.json")
    yield from _read_schema(ANY_OBJECT if outputs.json_object else None, f"{field}.json_object")
    yield from _read_choices(outputs.choice, f"{field}.choice")
    yield from _read_tag(outputs.structural_tag, f"{field}.structural_tag")
    yield from _read_text(expressions.from_regex, outputs.regex, f"{field}.regex")
    yield from _read_text(expressions.from_grammar, outputs.grammar, f"{field}.grammar")


def _read_schema(schema: Schema | None, field: str) -> list[AnswerConstraint]:
    return [] if schema is None else [AnswerConstraint(schema, field)]


def _read_choices(choices: Choices, field: str) -> list[AnswerConstraint]:
    if choices is None:
        return []
    return _make_constraint(lambda: expressions.from_choices([*map(str, choices)]), field)


def _read_tag(tag: dict[str, Any] | None, field: str) -> list[AnswerConstraint]:
    return (
        _make_constraint(lambda: expressions.from_structural_tag(tag, field), field) if tag else []
    )


def _read_text(
    convert: Callable[[str], Expression], text: str, field: str
) -> list[AnswerConstraint]:
    return _make_constraint(lambda: convert(text), field) if text else []


def _make_constraint(make: Callable[[], Expression], field: str) -> list[AnswerConstraint]:
    """Return the constraint that `make` gives, or raise its error as one of `field`."""
    try:
        return [AnswerConstraint(make(), field)]
    except ValueError as error:
        raise invalid(field, str(error)) from None
    except RecursionError:
        raise invalid(field, "it is nested too deeply") from None
