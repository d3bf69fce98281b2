"""Reads named API keys from a config file's [[keys]] tables. No error here quotes a value."""

import hashlib
import re
import secrets
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from gateway.config.settings import ServerSettings
from gateway.http.caller import ANONYMOUS, Caller
from protocol.options import INT32_MAX, comma_list

_NAME = re.compile(r"\w[\w .@-]{0,63}")
_HASH = re.compile(r"sha256:[0-9a-f]{64}", re.IGNORECASE)

_Limit = Annotated[int, Field(ge=1, le=2**53)]


class BadKey(Exception):
    """A [[keys]] table is wrong. `path` is the table's index, and the field if one is at fault."""

    def __init__(self, problem: str, index: int, *field: str | int) -> None:
        # An unknown field is not named, as it may be a key that was pasted in the wrong place.
        known = [name for name in field if str(name).replace("-", "_") in KeyTable.model_fields]
        super().__init__(f"{'.'.join(map(str, [f'keys[{index}]', *known]))}: {problem}")
        self.problem = problem
        self.path = (index, *field)


def digest(key: str) -> bytes:
    """Return a key's SHA-256, by which it is stored and looked up."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


class KeyTable(BaseModel):
    """The fields of one [[keys]] table."""

    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", "-"),
        validate_by_name=True,
        extra="forbid",
        str_strip_whitespace=True,
    )

    name: str
    key: str = ""
    hash: str = ""
    weight: float = Field(1.0, ge=0.001, le=1_000_000)
    priority: int = Field(0, ge=-INT32_MAX, le=INT32_MAX)
    models: frozenset[str] | None = Field(None, min_length=1)
    max_requests: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    private_cache: bool = False
    cache_group: str = Field("", pattern=r"^[^\x00]*$", max_length=64)
    admin: bool = False

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if not _NAME.fullmatch(name):
            raise ValueError(
                "write up to 64 letters, digits, spaces and _.@-, a letter or digit first"
            )
        if name == ANONYMOUS.name:
            raise ValueError("that is the name of callers with no key; choose another")
        return name

    @field_validator("key")
    @classmethod
    def _check_key(cls, key: str) -> str:
        if _HASH.fullmatch(key):
            raise ValueError("this is a hash; call the field hash")
        return key

    @field_validator("hash")
    @classmethod
    def _check_hash(cls, hash: str) -> str:
        if not _HASH.fullmatch(hash):
            raise ValueError("write sha256: and 64 hex digits, as --make-key prints them")
        return hash

    @field_validator("models", mode="before")
    @classmethod
    def _split_models(cls, models: Any) -> Any:
        return comma_list(models) if isinstance(models, str) else models

    @model_validator(mode="after")
    def _check_one_secret(self) -> Self:
        if bool(self.key) == bool(self.hash):
            raise ValueError("give either key or hash")
        return self

    @model_validator(mode="after")
    def _check_one_cache(self) -> Self:
        if self.private_cache and self.cache_group:
            raise ValueError("give either private-cache or cache-group")
        return self

    def to_caller(self) -> Caller:
        hashed = digest(self.key) if self.key else bytes.fromhex(self.hash.partition(":")[2])
        return Caller(digest=hashed, **self.model_dump(exclude={"key", "hash"}))


def read_keys(
    tables: Sequence[Mapping[str, Any]], settings: ServerSettings, served: Collection[str]
) -> list[Caller]:
    """Validate the tables, and return their callers. `served` has this host's models' names."""
    callers = [_read_table(table, index) for index, table in enumerate(tables)]
    owners = {digest(key): "a flag or key file" for key in settings.unnamed_keys}
    for index, caller in enumerate(callers):
        if caller.digest in owners:
            raise BadKey(f"{owners[caller.digest]} has the same key; give each its own", index)
        owners[caller.digest] = f"keys[{index}]"
    names: dict[str, int] = {}
    for index, caller in enumerate(callers):
        first = names.setdefault(caller.name, index)
        if first != index:
            raise BadKey(f"keys[{first}] has the same name; give each its own", index, "name")
        if digest(caller.name) in owners:
            raise BadKey("it is also a key, and names are logged; choose another", index, "name")
        if not settings.listen_workers and any(name not in served for name in caller.models or ()):
            raise BadKey(f"one is not served; choose from {', '.join(served)}", index, "models")
    return callers


def make_key(name: str) -> tuple[str, str]:
    """Return a new random key, and the [[keys]] table that holds its hash."""
    key = f"sk-{secrets.token_hex(24)}"
    caller = _read_table({"name": name, "key": key}, 0)
    return key, f'\n[[keys]]\nname = "{caller.name}"\nhash = "sha256:{caller.digest.hex()}"'


def _read_table(table: Mapping[str, Any], index: int) -> Caller:
    try:
        return KeyTable.model_validate(table).to_caller()
    except ValidationError as errors:
        error = errors.errors()[0]
    problem = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        fields = ", ".join(str(field.alias) for field in KeyTable.model_fields.values())
        problem = f"a key has no such field; choose from {fields}"
    raise BadKey(problem, index, *error["loc"][:1])
