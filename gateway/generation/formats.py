"""The ways in which a request asks for JSON."""

from typing import Any, Literal

from pydantic import Field, field_validator

from gateway.chat.schema import schema_grammar
from gateway.generation.body import GenerationBody
from gateway.generation.catalog import Served
from gateway.http.body import Body
from gateway.http.errors import invalid

Schema = dict[str, Any] | bool
ANY_OBJECT: Schema = {"type": "object"}


class NamedSchema(Body):
    value: Schema | None = Field(None, alias="schema")


class TypedFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class ResponseFormat(TypedFormat):
    json_schema: NamedSchema | None = None


def schema_in(asked: TypedFormat, field: str) -> Schema | None:
    """None for plain text. A schema in the wrong place is refused, never dropped."""
    schema, place = asked.value, f"{field}.schema"
    wrapper = asked.json_schema if isinstance(asked, ResponseFormat) else None
    if wrapper or (isinstance(asked, ResponseFormat) and schema is None):
        schema, place = wrapper.value if wrapper else None, f"{field}.json_schema.schema"
    if schema is None and (wrapper or asked.type == "json_schema"):
        raise invalid(place, "Field required")
    if asked.type == "text" and schema is not None:
        raise invalid(f"{field}.type", "with a schema it must be json_schema")
    return ANY_OBJECT if schema in (None, {}) and asked.type == "json_object" else schema


class FormatBody(GenerationBody):
    json_schema: Schema | None = None
    response_format: ResponseFormat | None = None

    @field_validator("response_format", mode="before")
    @classmethod
    def _empty_is_absent(cls, value: Any) -> Any:
        return value or None

    @property
    def schema_field(self) -> str:
        return "response_format" if self.json_schema is None else "json_schema"

    def wanted_schema(self, served: Served) -> Schema | None:
        format = self.response_format
        asked = schema_in(format, "response_format") if format else None
        if asked is not None and self.json_schema is not None:
            raise invalid("json_schema", "it cannot be combined with response_format")
        given = (asked, self.json_schema, self.default_schema(served))
        return next((schema for schema in given if schema is not None), None)


def guide_for(body: FormatBody, served: Served) -> str:
    schema = body.wanted_schema(served)
    return "" if schema is None else schema_grammar(schema, body.schema_field)
