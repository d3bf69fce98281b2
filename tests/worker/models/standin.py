"""A hub on loopback, with the two routes that slotpool uses. Repositories are local folders."""

import hashlib
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

TOKEN = "let-me-in"


class Hub(ThreadingHTTPServer):
    """Serves `root/owner/name`. Files of the owner `gated` need TOKEN."""

    def __init__(self, root: Path) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commit = "1" * 40
        self.failing = False
        self.downloads: list[str] = []


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub = self.server
        match unquote(urlsplit(self.path).path).split("/")[1:]:
            case _ if hub.failing:
                self._reply(503)
            case ["api", "models", owner, name] if (folder := hub.root / owner / name).is_dir():
                files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
                siblings = [{"rfilename": str(file)} for file in files]
                info = {"id": f"{owner}/{name}", "sha": hub.commit, "siblings": siblings}
                self._reply(200, json.dumps(info).encode())
            case ["gated", *_] if self.headers["Authorization"] != f"Bearer {TOKEN}":
                self._reply(401, error="GatedRepo")
            case [owner, name, "resolve", _, *file]:
                if self.command == "GET":
                    hub.downloads.append("/".join(file))
                self._reply(200, hub.root.joinpath(owner, name, *file).read_bytes())
            case _:
                self._reply(404, error="RepoNotFound")

    def do_HEAD(self) -> None:
        self.do_GET()

    def log_message(self, format: str, *arguments: object) -> None:
        """Keep stderr for the progress bars that tests look for."""

    def _reply(self, status: int, body: bytes = b"", error: str = "") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
