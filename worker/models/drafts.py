"""From -md, -hfd or the model's own repository to the file that drafts for it."""

import logging
from pathlib import Path

from protocol.drafts import DraftSource
from protocol.launch.model import ModelSettings
from protocol.launch.speculation import named_sources
from worker.models.header import read_header
from worker.models.names import choose_companion, choose_gguf, parse_spec
from worker.models.resolve import resolve

log = logging.getLogger(__name__)


def resolve_draft(settings: ModelSettings, model: Path) -> Path | None:
    """As in llama-server, draft-mtp takes a repository's mtp- file where no file is named."""
    path, repo = settings.draft_model, settings.draft_hf_repo
    if DraftSource.MTP in named_sources(settings) and not path:
        lacks_head = not (repo or read_header(model).has_head)
        if head := _head_in(settings.hf_repo if lacks_head else repo, model, settings):
            return head
    if not (path or repo):
        return None
    return resolve(path=path, repo=repo, token=settings.hf_token, offline=settings.offline)


def _head_in(repo: str, model: Path, settings: ModelSettings) -> Path | None:
    if not repo:
        return None

    from worker.models.hub import HubError, cached_snapshots, open_repository

    spec = parse_spec(repo)

    def head_among(files: list[str]) -> str | None:
        return choose_companion(files, choose_gguf(files, spec.quant) or model.name, "mtp-")

    if not settings.offline:
        try:
            source = open_repository(spec, settings.hf_token)
            return source.fetch(file) if (file := head_among([*source.files])) else None
        except HubError as error:
            log.warning("looking for an MTP head only in the cache; %s", error)
    cached = (own.fetch(f) for own in cached_snapshots(spec) if (f := head_among([*own.files])))
    return next(cached, None)
