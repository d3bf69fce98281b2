"""/v1/files: the input and the output of OpenAI's batches."""

from functools import partial
from typing import Any, Literal

from aiohttp import BodyPartReader, web
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from gateway.http.body import validate
from gateway.http.errors import invalid
from gateway.http.exchange import Access, Route, reply
from gateway.http.form import read_form_with_upload, read_part_blocks
from gateway.routes.batches.paging import Cursor, describe_page, read_query
from gateway.routes.batches.transfer import (
    check_announced_size,
    receive_parts,
    send_content,
    staging,
)
from gateway.routes.call import Call
from gateway.routes.respond import sized_reply
from gateway.store import files, objects
from gateway.store.files import File, Page, Part

MAX_LIFETIME = 30 * 86400
_MAX_BYTES = 200 * 2**20
_FILENAME_CHARACTERS = 255
_ENTRY_BYTES = 256  # of a listed file, as JSON


class UploadFields(BaseModel):
    """The text fields of an upload's form."""

    purpose: Literal["batch"]
    lifetime: int | None = Field(None, alias="expires_after[seconds]", ge=1, le=MAX_LIFETIME)


class FilesQuery(BaseModel):
    """The query of GET /v1/files."""

    after: Cursor = ""
    limit: int = Field(10_000, ge=1, le=10_000)
    order: Literal["asc", "desc"] = "desc"
    purpose: Cursor = ""


def _describe(file: File) -> dict[str, Any]:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.n_bytes,
        "created_at": int(file.created_at),
        "expires_at": int(file.expires_at) if file.expires_at else None,
        "filename": file.filename.decode(),
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }


async def _find_file(call: Call) -> File:
    id = call.http.match_info["id"]
    return await call.service.store.read(partial(files.find_file, id=id, owner=call.caller.owner))


async def _store_content(call: Call, id: str, upload: BodyPartReader) -> str:
    """Store the content of a form's file, and return the file's name."""

    def add_part(connection: Connection, part: Part) -> None:
        files.check_room(connection, len(part.data), call.settings.store_mib)
        files.add_parts(connection, id, [part])

    number = 0
    async for data in receive_parts(call, read_part_blocks(upload), _MAX_BYTES):
        number += 1
        await call.service.store.write(partial(add_part, part=Part(number, data)))
    if not number:
        raise invalid("file", "it is empty")
    return (upload.filename or "file")[:_FILENAME_CHARACTERS]


async def upload_file(call: Call) -> web.Response:
    """Store the JSONL file of a batch, from a multipart form with `file` and `purpose`."""
    await check_announced_size(call, _MAX_BYTES)
    id = files.make_id("file-")
    owner = call.caller.owner
    async with staging(call, [id], partial(files.stage, id=id, owner=owner)):
        receive = partial(_store_content, call, id)
        texts, name = await read_form_with_upload(call.http, call.settings.client_timeout, receive)
        fields = validate(UploadFields, texts)

        def publish(connection: Connection) -> File:
            files.publish_file(connection, id, name, fields.purpose, fields.lifetime)
            return files.find_file(connection, id, owner)

        return reply(_describe(await call.service.store.write_in_time(publish)))


async def list_files(call: Call) -> web.Response:
    """The key's files."""
    query = read_query(call, FilesQuery)
    page = Page(query.limit, query.after, oldest_first=query.order == "asc")
    read = partial(files.list_files, owner=call.caller.owner, page=page, purpose=query.purpose)
    found = await call.service.store.read(read)

    def describe_all() -> dict[str, Any]:
        entries = list(map(_describe, found[: page.limit]))
        return {"object": "list"} | describe_page(entries, has_more=len(found) > page.limit)

    return await sized_reply(call, _ENTRY_BYTES * len(found), describe_all)


async def get_file(call: Call) -> web.Response:
    """A file's name, size and purpose."""
    return reply(_describe(await _find_file(call)))


async def get_content(call: Call) -> web.StreamResponse:
    """A file's content."""
    file = await _find_file(call)
    return await send_content(call, file.id, file.n_bytes)


async def delete_file(call: Call) -> web.Response:
    """Delete a file. A batch that was made from it goes on."""
    id = call.http.match_info["id"]
    remove = partial(objects.remove, kind=files.FILE, id=id, owner=call.caller.owner)
    await call.service.store.erase(remove)
    return reply({"id": id, "object": "file", "deleted": True})


ROUTES = (
    Route("POST", ("/v1/files",), upload_file),
    Route("GET", ("/v1/files",), list_files, access=Access.READ),
    Route("GET", ("/v1/files/{id}",), get_file, access=Access.READ),
    Route("GET", ("/v1/files/{id}/content",), get_content, access=Access.READ),
    Route("DELETE", ("/v1/files/{id}",), delete_file),
)
