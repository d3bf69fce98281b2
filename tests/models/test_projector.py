"""llama.cpp's converter makes a projector that the server can use."""

import shutil

from huggingface_hub import hf_hub_download
from PIL import Image

from tests.checkpoints import SEEING
from tests.projectors import image_part, saved, text_part
from tests.server import Server
from tests.worker.models.synthetic import edit_json


def test_a_converted_model_sees(tmp_path):
    for name in ("config", "preprocessor_config", "tokenizer", "tokenizer_config"):
        shutil.copy(hf_hub_download(SEEING, f"{name}.json"), tmp_path)
    (tmp_path / "model.safetensors").symlink_to(hf_hub_download(SEEING, "model.safetensors"))
    # The built-in converter does not know the model by this name.
    edit_json(tmp_path / "config.json", architectures=["SmolVLMForConditionalGeneration"])
    edit_json(tmp_path / "preprocessor_config.json", size={"longest_edge": 512})  # fewer tiles
    image = image_part(saved(Image.new("RGB", (64, 64), "red")))
    with Server("-m", tmp_path, "-c", 2048, "-np", 1) as server:
        assert server.log.count("Converting with llama.cpp: 100%") >= 2
        reply = server.chat([image, text_part("What colour is this image?")]).ok
        assert "red" in reply["choices"][0]["message"]["content"].lower()
