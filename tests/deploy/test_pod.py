"""A node's command as the chart gives it, with folders in place of its volumes."""

import os
import re
import shutil

import pytest

from gateway.http.keys import make_key
from tests.deploy.programs import container_of, rendered_chart
from tests.server import BIN, Command, Server, eventually, free_port
from tests.tiny import tiny_model

VALUES = "replicas=1,modelsClaim=m,secrets.config=c,cache.diskTier=1Gi,contextSize=1024,slots=1"
(CI_KEY, CI_TABLE), (ANN_KEY, ANN_TABLE) = make_key("ci"), make_key("ann")


class Pod(Server):
    def __init__(self, root):
        (pods,) = [o for o in rendered_chart("--set", VALUES) if o["kind"] == "StatefulSet"]
        container = container_of(pods)
        assert {"/config", "/models", "/conversations"} <= {
            mount["mountPath"] for mount in container["volumeMounts"]
        }

        def localised(text):
            text = re.sub("/(config|models|conversations|cache)", rf"{root}\g<0>", text)
            return text.replace("$$", "$").replace("sleep 10", "sleep 0.2")

        self.port, self.headers = free_port(), {"x-api-key": ANN_KEY}
        self.url = f"http://127.0.0.1:{self.port}"
        env = {each["name"]: localised(each["value"]) for each in container["env"]}
        Command.__init__(
            self,
            *map(localised, container["command"] + container["args"]),
            *("--host", "127.0.0.1", "--port", self.port, "-t", 1),
            env=env | {"PATH": f"{BIN}:{os.environ['PATH']}", "HF_HOME": str(root / "cache")},
        )


def store_secret(root, text):
    (draft := root / "config" / "draft").write_text(text)
    draft.replace(root / "config" / "slotpool.toml")


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_path):
    root = tmp_path_factory.mktemp("pod")
    for volume in ("config", "models", "conversations"):
        (root / volume).mkdir()
    shutil.copy(tiny_path, root / "models" / "first.gguf")
    store_secret(root, CI_TABLE + ANN_TABLE)
    return root


@pytest.fixture(scope="module")
def pod(root):
    with Pod(root) as pod:
        pod.wait_until_ready()
        yield pod


def test_a_key_that_leaves_the_secret_stops_working(pod, root):
    def status():
        return pod.send("GET", "/usage", None, {"x-api-key": CI_KEY}).status

    assert status() == 200
    store_secret(root, ANN_TABLE)
    eventually(lambda: status() == 401)


def test_a_model_that_enters_the_claim_is_served_and_the_loaded_one_stays(pod, root, tiny_path):
    pod.complete(model="first").ok
    (worker,) = pod.workers
    shutil.copy(tiny_path, root / "models" / ".second.gguf")
    (root / "models" / ".second.gguf").rename(root / "models" / "second.gguf")
    eventually(lambda: pod.get("/v1/models/second").status == 200)
    pod.complete(model="second").ok
    assert worker["pid"] in [each["pid"] for each in pod.workers]
    assert "reloading" not in pod.log


def test_an_edited_comment_replaces_no_worker(pod, root):
    def reload():
        return pod.get("/status").ok["reload"]

    pod.complete(model="first").ok
    workers = [each["pid"] for each in pod.workers]
    last = reload()
    store_secret(root, ANN_TABLE + "# Only Ann is left.\n")
    eventually(lambda: reload() != last and reload()["state"] == "done")
    assert [each["pid"] for each in pod.workers] == workers


def test_a_model_that_is_replaced_under_its_name_is_served(pod, root):
    old = pod.complete(model="first").ok["content"]
    draft = tiny_model(root / "models" / ".first.gguf", seed=1, n_ctx_train=65536, fill_in=True)
    draft.rename(root / "models" / "first.gguf")
    eventually(lambda: pod.complete(model="first").ok["content"] != old)


def test_sigterm_reaches_the_server_and_leaves_conversations_in_their_claim(pod, root):
    pod.complete([40 + n % 50 for n in range(600)], model="first").ok
    pod.process.terminate()
    assert pod.wait() == 0
    assert list((root / "conversations").glob("kv-*/0*"))
