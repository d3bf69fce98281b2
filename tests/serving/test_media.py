"""Images and audio through the real processes, on every route."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest
from PIL import Image

from tests.checkpoints import SEEING
from tests.projectors import (
    audio_part,
    b64,
    image_part,
    picture,
    saved,
    seeing_model,
    text_part,
    tiny_projector,
    tone,
)
from tests.server import BIN, EXACT, Command, Server, user
from tests.simgpu.device import SimulatedGpus
from tests.tiny import tiny_model

CAT, DOG = picture(1), picture(2)
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("media")).joinpath("cat.png").write_bytes(CAT)
    seeing_model(folder, "tiles")
    tiny_projector(folder / "mmproj.gguf", hears=True)
    return folder


def loading(folder):
    return "-m", folder / "model.gguf", "--mmproj", folder / "mmproj.gguf"


@pytest.fixture(scope="module")
def server(folder):
    sources = "--media-path", folder, "--media-allow-private-urls"
    with Server(*loading(folder), "-c", 4096, "-np", 2, *sources, *EXACT) as server:
        yield server
        assert [worker["restarts"] for worker in server.workers] == [0], server.log


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def said(server, *parts):
    return server.chat(list(parts), **GREEDY).ok["choices"][0]["message"]["content"]


def test_the_modalities_are_listed(server, tiny):
    assert server.get("/props").ok["modalities"] == {"vision": True, "video": False, "audio": True}
    listed = server.get("/v1/models").ok
    assert listed["data"][0]["architecture"]["input_modalities"] == ["text", "image", "audio"]
    assert listed["models"][0]["capabilities"] == ["completion", "multimodal"]
    assert tiny.get("/v1/models").ok["models"][0]["capabilities"] == ["completion"]


def test_every_dialect_gives_one_reply_and_one_count(server, client):
    url, question = f"data:image/png;base64,{b64(CAT)}", text_part("What is it?")
    options = {"model": "m", "extra_body": GREEDY}
    chat = client.chat.completions.create(
        messages=[user([image_part(CAT), question])], max_tokens=16, **options
    )
    expected = chat.choices[0].message.content, chat.usage.prompt_tokens
    assert expected[1] > server.chat([question]).ok["usage"]["prompt_tokens"] + 5 * 16
    assert expected[0] != said(server, image_part(DOG), question)

    items = [user([{"type": "input_image", "image_url": url}, question | {"type": "input_text"}])]
    response = client.responses.create(input=items, max_output_tokens=16, **options)
    assert (response.output_text, response.usage.input_tokens) == expected
    assert client.responses.input_tokens.count(model="m", input=items).input_tokens == expected[1]

    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    source = {"type": "base64", "media_type": "image/jpeg", "data": b64(CAT)}  # a wrong type
    turns = [user([{"type": "image", "source": source}, question])]
    assert messages.create(messages=turns, max_tokens=16, **options).content[0].text == expected[0]
    assert messages.count_tokens(model="m", messages=turns).input_tokens == expected[1]

    text = server.post("/apply-template", messages=[user([image_part(CAT), question])]).ok["prompt"]
    marker = server.get("/props").ok["media_marker"]
    for own in (text, text.replace(marker, "<__media__>")):
        native = server.complete({"prompt_string": own, "multimodal_data": [b64(CAT)]}, **GREEDY).ok
        assert (native["content"], native["tokens_evaluated"]) == expected


def test_a_tools_result_may_be_an_image(server):
    def replies(data):
        block = {"type": "image", "source": {"type": "base64", "data": b64(data)}}
        call = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
        turns = [user("Read it"), {"role": "assistant", "content": [call]}, user([result])]
        output = [{"type": "input_image", "image_url": b64(data)}]
        items = [
            user("Read it"),
            {"type": "function_call", "call_id": "1", "name": "read", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": output},
        ]
        first = server.post("/v1/messages", messages=turns, max_tokens=16, **GREEDY).ok
        second = server.post("/v1/responses", input=items, max_output_tokens=16, **GREEDY).ok
        return first["content"][0]["text"], second["output"][0]["content"][0]["text"]

    cat, dog = replies(CAT), replies(DOG)
    assert cat[0] == cat[1] != dog[0] == dog[1]


def test_a_file_and_a_url_are_the_same_image(server, folder):
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        sources = [CAT, "file://cat.png", f"http://127.0.0.1:{site.server_port}/cat.png"]
        assert len({said(server, image_part(source)) for source in sources}) == 1
        site.shutdown()


def test_an_image_is_part_of_the_cached_prefix(server):
    def usage(data, question):
        own = server.chat([text_part("Look: "), image_part(data), text_part(question)]).ok["usage"]
        return own["prompt_tokens"] - own["prompt_tokens_details"]["cached_tokens"]

    usage(picture(5), "A?")
    assert usage(picture(5), "B?") < 20
    assert usage(picture(6), "B?") > 5 * 16


def test_text_that_looks_like_a_marker_stays_text(server):
    text = server.get("/props").ok["media_marker"] + "<__media__><global-img>"
    counts = [
        server.chat([image_part(CAT), text_part(own)]).ok["usage"]["prompt_tokens"]
        for own in ("X", "X" + text)
    ]
    assert counts[1] - counts[0] >= len(text) - 2  # a token for each byte, but for a merge or two
    assert server.complete(text.removesuffix("<global-img>")).ok["prompt"] in text


def test_sounds_are_heard_and_transcribed(server, client):
    question = text_part("Transcribe audio to text")
    low, high = (said(server, question, audio_part(tone(hertz))) for hertz in (200, 3000))
    assert low != high
    options = {"model": "m", "file": ("a.wav", tone(200)), "temperature": 0}
    create = partial(client.audio.transcriptions.create, extra_body={"max_tokens": 16}, **options)
    whole = create()
    assert (whole.text, whole.usage.output_tokens) == (low, 16)
    assert create(response_format="text") == low
    *deltas, done = create(stream=True)
    assert "".join(each.delta for each in deltas) == done.text == low
    long = create(file=("a.mp3", tone(200, 35, 22050, "MP3", channels=2)))
    assert long.usage.input_tokens > whole.usage.input_tokens
    with pytest.raises(openai.BadRequestError, match="response_format"):
        create(response_format="srt")
    with pytest.raises(openai.BadRequestError, match="file: it is no image or audio"):
        create(file=("a.wav", b"nothing"))


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/json", b"{}"),
        ("multipart/form-data", b"no boundary"),
        (
            "multipart/form-data; boundary=b",
            b"--b\r\nContent-Disposition: form-data; name=file\r\n",
        ),
        ("multipart/form-data; boundary=b", b"--b\r\nA: b\r\n\r\nnever ends"),
        ("multipart/form-data; boundary=b", b"--b--\r\n"),
    ],
)
def test_a_bad_form_is_refused(server, kind, body):
    assert server.send("POST", "/v1/audio/transcriptions", body, {"Content-Type": kind}).error()


@pytest.mark.parametrize(
    ("part", "words"),
    [
        (image_part(CAT[:99]), "the image is damaged"),
        (image_part("data:text/html;base64,aGVsbG8="), "it is no image"),
        (image_part("file://../cat.png"), "--media-path has no"),
        (image_part(saved(Image.new("1", (9000, 9000)))), "the image is 9000 by 9000"),
        (image_part(picture(0, 200, 1)), "this model's projector can make nothing"),
        (audio_part(tone(0, 1801, 4000, "FLAC")), "the audio lasts 1801"),
        ({"type": "input_video", "input_video": {"data": "AAAA"}}, "video input is not supported"),
        ({"type": "input_image", "file_id": "file-1"}, "give its data or its URL"),
    ],
    ids=range(8),
)
def test_bad_media_get_a_400_that_names_the_part(server, part, words):
    turns = [{"role": "system", "content": "Hi"}, user([image_part(CAT), text_part("?"), part])]
    error = server.post("/v1/chat/completions", messages=turns).error()
    assert error["message"].startswith(f"messages[1].content[2]: {words}")


def test_too_many_files_and_markers_are_refused(server, tiny):
    assert (
        "content[256]: the limit is 256" in server.chat([image_part(CAT)] * 257).error()["message"]
    )
    assert server.chat([image_part(CAT)] * 30).error()["type"] == "exceed_context_size_error"
    prompt = {"prompt_string": "No marker", "multimodal_data": [b64(CAT)]}
    assert "1 files, and prompt_string has 0" in server.complete(prompt).error()["message"]
    assert "--mmproj" in tiny.complete(prompt).error()["message"]
    client = openai.OpenAI(base_url=f"{tiny.url}/v1", api_key="none", max_retries=0)
    with pytest.raises(openai.InternalServerError, match=r"501.*does not read audio"):
        client.audio.transcriptions.create(model="m", file=("a.wav", tone()))


@pytest.mark.parametrize("size", [(1, 1), (60, 1), (1, 60), (20, 599), (2001, 67)])
def test_an_image_of_any_shape_is_read(server, size):
    assert said(server, image_part(picture(0, *size)))


def test_inputs_with_images_are_embedded(tmp_path):
    seeing_model(tmp_path, "m-rope")
    with Server(*loading(tmp_path), "--embeddings", "--pooling", "mean", "-c", 512) as server:
        inputs = [
            {"content": [text_part("See "), image_part(CAT), text_part("\n")]},
            {"prompt_string": "See <__media__>\n", "multimodal_data": [b64(CAT)]},
            {"prompt_string": "See <__media__>\n", "multimodal_data": [b64(DOG)]},
            "See \n",
        ]
        data = server.post("/v1/embeddings", input=inputs).ok["data"]
        cat, same, dog, text = (entry["embedding"] for entry in data)
        near = pytest.approx(cat, abs=1e-4)  # the batch that an input lands in changes its rounding
        assert same == near and dog != near and text != near


def test_documents_with_images_are_ranked(tmp_path):
    template = {"tokenizer.chat_template.rerank": "{query}<|im_end|>{document}?"}
    tiny_model(tmp_path / "model.gguf", architecture="qwen3", metadata=template)
    tiny_projector(tmp_path / "mmproj.gguf")
    with Server(*loading(tmp_path), "--reranking") as server:
        documents = [{"image": b64(CAT)}, {"text": "", "image": [b64(CAT)]}, {"image": b64(DOG)}]
        results = server.post("/rerank", query="A cat", documents=documents).ok["results"]
        scores = {result["index"]: result["relevance_score"] for result in results}
        assert scores[0] == pytest.approx(scores[1], abs=1e-4) != scores[2]


def test_the_fit_counts_the_projector_on_its_device(folder):
    def buffers(*flags):
        command = BIN / "slotpool", *loading(folder), "--check", "-c", 512, "-dev", "CUDA0", *flags
        with Command(*command, env=SimulatedGpus((4096, 4096)).environment) as check:
            assert check.wait() == 0, check.log
            rows = [line.split() for line in check.log.splitlines()]
        return {
            w: int(row[n + 3]) for row in rows for n, w in enumerate(row[:3]) if w[:4] == "CUDA"
        }

    beside, apart = buffers(), buffers("-mmdev", "CUDA1")
    assert beside["CUDA0"] > apart["CUDA0"] and apart["CUDA1"] > 0


def test_a_projector_on_a_gpu_of_its_own_gives_the_same_reply(server, folder):
    flags = "-c", 512, "-dev", "CUDA0", "-mmdev", "CUDA1", "-ot", "ffn_up=CUDA0", *EXACT
    with Server(*loading(folder), *flags, env=SimulatedGpus((4096, 4096)).environment) as gpus:
        assert said(gpus, image_part(CAT)) == said(server, image_part(CAT))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--mmproj", "model.gguf"), "is not a projector"),
        (("--mmproj", "missing.gguf"), "does not exist"),
        (("--media-path", "missing"), "is not a folder"),
    ],
)
def test_a_bad_flag_stops_the_start(folder, flags, words):
    with Command(BIN / "slotpool", "-m", "model.gguf", "--port", 0, *flags, cwd=folder) as command:
        assert command.wait() == 1 and words in command.log


def test_a_real_model_names_a_colour():
    """One small image, in two tiles."""
    with Server("-hf", SEEING, "-c", 1024, "-np", 1, "--image-max-tokens", 64) as server:
        parts = [
            image_part(saved(Image.new("RGB", (64, 64), "blue"))),
            text_part("Name the colour."),
        ]
        assert "blue" in server.chat(parts).ok["choices"][0]["message"]["content"].lower()
