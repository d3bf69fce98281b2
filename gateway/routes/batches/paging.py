"""The queries and the replies of the routes that list files and batches."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field

from gateway.http.body import validate
from gateway.routes.call import Call

Q = TypeVar("Q", bound=BaseModel)

Cursor = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{0,128}$")]


def read_query(call: Call, model: type[Q]) -> Q:
    return validate(model, {name: value for name, value in call.http.query.items() if value})


def describe_page(entries: Sequence[dict[str, Any]], *, has_more: bool) -> dict[str, Any]:
    return {
        "data": entries,
        "first_id": entries[0]["id"] if entries else None,
        "last_id": entries[-1]["id"] if entries else None,
        "has_more": has_more,
    }
