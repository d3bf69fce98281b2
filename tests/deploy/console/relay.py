"""A network between the browser and a server, on loopback, that a test can break."""

import re
import select
import socket
import threading
from contextlib import suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer

CHAT_REQUEST = re.compile(rb"POST \S*/v1/chat/completions")
STORY_END = b"!"  # the last byte of STORY, which is nowhere else in a reply


class Relay(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.target = ("127.0.0.1", target_port)
        self.is_down = False  # all connections close, and new ones close at once
        self.chat_bytes = None  # after so many of a chat's reply, its connection goes silent
        self.has_gone_silent = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_down = True
        self.shutdown()
        self.server_close()


class _Connection(BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as upstream:
            self._pass_bytes(self.request, upstream)

    def _pass_bytes(self, browser, upstream):
        n_left = None
        while True:
            ready, _, _ = select.select([browser, upstream], [], [], 0.02)
            if self.server.is_down:
                return
            for source in ready:
                if not (data := source.recv(2**16)):
                    return
                if source is browser:
                    if CHAT_REQUEST.match(data):
                        n_left = self.server.chat_bytes
                    upstream.sendall(data)
                    continue
                if n_left is not None:
                    if STORY_END in data:  # a busy server merges the story into few events
                        n_left = min(n_left, data.index(STORY_END))
                    data = data[:n_left]
                    n_left -= len(data)
                browser.sendall(data)
                if n_left == 0:
                    self.server.has_gone_silent = True
