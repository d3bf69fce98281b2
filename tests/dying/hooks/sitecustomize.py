"""Faults for real worker processes, at exact moments. Python imports this at start-up.

Each fault is a file in the folder TEST_FAULTS. Those that strike once are taken by one process.
"""

import os
import resource
import signal
import sys
import time
from pathlib import Path


def _fault(name):
    try:
        return Path(os.environ["TEST_FAULTS"], name).read_text()
    except FileNotFoundError:
        return None


def _take(name):
    try:
        Path(os.environ["TEST_FAULTS"], name).unlink()
    except FileNotFoundError:
        return False
    return True


def _die(number=signal.SIGKILL):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), number)


def _before(owner, name):
    def wrap(hook):
        original = getattr(owner, name)

        def hooked(*arguments, **options):
            hook(*arguments)
            return original(*arguments, **options)

        setattr(owner, name, hooked)
        return hook

    return wrap


def _install():
    from worker.engine.engine import Engine
    from worker.engine.projector import Projector
    from worker.link import GatewayLink
    from worker.tokenizer.prompts import PromptTokenizer

    @_before(Engine, "__init__")
    def load(_, spec, _path):
        while _fault("hold-load") is not None:
            time.sleep(0.01)
        if _take("die-loading") or _fault(f"broken-{spec.status.worker}") is not None:
            _die()
        if _fault("illegal") is not None and spec.settings.repack:
            _die(signal.SIGILL)

    serving = []  # the decodes of a load reach positions too

    @_before(GatewayLink, "introduce")
    def serve(*_):
        serving.append(True)

    @_before(Engine, "launch")
    @_before(Engine, "launch_ahead")
    def decode(_, plan, *_pick):
        time.sleep(plan.n_tokens * float(_fault("seconds-a-token") or 0))
        if not serving:
            return
        reached = max(chunk.position + len(chunk.tokens) for chunk in plan.chunks)
        if reached >= int(_fault("die-at") or 10**9) and _take("die-at"):
            _die()
        if reached >= int(_fault("hang-at") or 10**9) and _take("hang-at"):
            time.sleep(10**6)
        if (token := _fault("poison")) and any(int(token) in chunk.tokens for chunk in plan.chunks):
            _die(signal.SIGABRT)
        while reached >= int(_fault("hold-at") or 10**9):
            time.sleep(0.01)

    @_before(Projector, "encode")
    def encode(*_):
        if _take("die-encoding"):
            _die()
        time.sleep(float(_fault("seconds-an-encoding") or 0))

    @_before(Projector, "preprocess")
    def preprocess(*_):
        if _fault("poison-file") is not None:
            _die(signal.SIGSEGV)

    @_before(PromptTokenizer, "tokenize")
    def tokenize(_, pieces, *_options):
        if _fault("poison-text") in pieces:
            _die(signal.SIGSEGV)


def _hang_up_once_listening():
    from gateway.server import Server

    original = Server.open

    async def hooked(server):
        await original(server)
        os.kill(os.getpid(), signal.SIGHUP)

    Server.open = hooked


if "worker.main" in sys.orig_argv:
    _install()
elif "worker.probe" in sys.orig_argv and _take(f"kill-probe-{sys.orig_argv[-1]}"):
    _die()
elif "--port" in sys.orig_argv and _take("hang-up-listening"):
    _hang_up_once_listening()
