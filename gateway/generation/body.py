"""The request fields that every generating dialect takes."""

from typing import Any

from pydantic import AliasChoices, Field, field_validator

from gateway.generation.adapters import AdapterScale
from gateway.generation.catalog import ServedModel
from gateway.generation.prediction import Prediction
from gateway.generation.vllm_fields import VllmFields
from gateway.http import limits


class GenerationBody(VllmFields):
    """The base of every generating route's body. `read_params` reads the sampling fields."""

    stream: bool = False
    n: int = Field(1, ge=1, validation_alias=AliasChoices("n_cmpl", "n"))
    grammar: str = ""
    id_slot: int = -1
    lora: list[AdapterScale] | None = None
    cache_salt: str = Field("", max_length=256)
    prediction: Prediction | None = None
    sse_ping_interval: float | None = None
    timings_per_token: bool = False
    return_progress: bool = False
    preserved_tokens: list[str] = Field(default_factory=list)
    grammar_lazy: bool = False
    image_data: list[Any] = Field(default_factory=list)
    multimodal_data: list[Any] | None = None

    @property
    def salt(self) -> str:
        return f"{self.cache_salt}\1{self.extra_key}" if self.extra_key else self.cache_salt

    def default_schema(self, served: ServedModel) -> dict[str, Any] | None:
        """Return the schema of --json-schema, unless the request has a grammar of its own."""
        return None if self.grammar else served.config.chat_settings.json_schema

    @field_validator("image_data", "multimodal_data")
    @classmethod
    def _refuse_images(cls, images: list[Any]) -> list[Any]:
        if images:
            form = '"prompt": {"prompt_string": TEXT, "multimodal_data": [BASE64]}'
            raise ValueError(f"image input is not supported in this field; send {form}")
        return images

    @field_validator("n")
    @classmethod
    def _limit_choices(cls, n: int) -> int:
        if n > limits.CHOICES:
            raise ValueError(f"the limit is {limits.CHOICES} choices")
        return n

    @field_validator("grammar_lazy")
    @classmethod
    def _refuse_lazy(cls, lazy: bool) -> bool:
        if lazy:
            raise ValueError(
                "lazy grammars are not supported; for tool calls, send tools in a chat"
            )
        return lazy
