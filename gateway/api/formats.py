"""The ways in which a request asks for JSON."""

from typing import Any, Literal

from pydantic import Field

from gateway.api.body import Body
from gateway.api.errors import invalid
from gateway.api.generation import GenerationBody
from gateway.api.service import Served

Schema = dict[str, Any] | bool
ANY_OBJECT: Schema = {"type": "object"}


class NamedSchema(Body):
    value: Schema | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class FormatBody(GenerationBody):
    json_schema: Schema | None = None
    response_format: ResponseFormat | None = None

    @property
    def schema_field(self) -> str:
        return "response_format" if self.json_schema is None else "json_schema"

    def wanted_schema(self, served: Served) -> Schema | None:
        asked = self.response_format
        if asked is None or asked.type == "text":
            return (
                served.offer.presentation.json_schema
                if self.json_schema is None
                else self.json_schema
            )
        if self.json_schema is not None:
            raise invalid("json_schema", "it cannot be combined with response_format")
        schema = asked.json_schema.value if asked.json_schema else asked.value
        if schema is None and asked.type == "json_schema":
            raise invalid("response_format.json_schema.schema", "Field required")
        return ANY_OBJECT if schema in (None, {}) and asked.type == "json_object" else schema
