"""Finds the draft model or MTP head for speculation: from -md, -hfd or the model's repository."""

import logging
from pathlib import Path

from protocol.drafts import DraftSource
from protocol.launch.model import ModelSettings
from protocol.launch.speculation import named_sources
from worker.models.header import read_header
from worker.models.names import choose_companion, choose_gguf, parse_spec
from worker.models.resolve import resolve
from worker.models.source import Source

log = logging.getLogger(__name__)


def resolve_draft(settings: ModelSettings, model: Path) -> Path | None:
    """Return the file that drafts for `model`, downloading it if need be.

    As in llama-server, draft-mtp takes a repository's mtp- file where no file is named.
    """
    path, repo = settings.draft_model, settings.draft_hf_repo
    if DraftSource.MTP in named_sources(settings) and not path:
        head_repo = repo
        if not repo and not read_header(model).has_head:
            head_repo = settings.hf_repo
        if head_repo and (head := _fetch_mtp_head(head_repo, model, settings)):
            return head
    if not (path or repo):
        return None
    return resolve(path=path, repo=repo, token=settings.hf_token, offline=settings.offline)


def _fetch_mtp_head(repo: str, model: Path, settings: ModelSettings) -> Path | None:
    from worker.models.hub import HubError, cached_snapshots, open_repository

    spec = parse_spec(repo)

    def fetch_from(source: Source) -> Path | None:
        model_file = choose_gguf(source.files, spec.quant) or model.name
        head = choose_companion(source.files, model_file, "mtp-")
        return source.fetch(head) if head else None

    if not settings.offline:
        try:
            return fetch_from(open_repository(spec, settings.hf_token))
        except HubError as error:
            log.warning("looking for an MTP head only in the cache; %s", error)
    for snapshot in cached_snapshots(spec):
        if head := fetch_from(snapshot):
            return head
    return None
