"""Tiny projectors with seeded random weights, for any `tiny_model`, and files to give them."""

import base64
import io

import numpy as np
import soundfile
from PIL import Image

from tests.tiny import N_EMBD, _matrix, _write, tiny_model

WIDTH, N_FF, PATCH, SIDE, N_MELS = 32, 64, 4, 32, 80
MARKERS = ("\n\n", "<fake_token_around_image>", "<global-img>")  # that libmtmd looks up


def tiny_projector(path, kind="idefics3", *, hears=False, seed=0):
    """`idefics3` cuts up to five tiles, `gemma3` is non-causal, and `qwen2vl_merger` is M-RoPE.

    With no kind it is blind. It `hears` as Ultravox does.
    """
    rng = np.random.default_rng(seed)
    keys, tensors = {"general.type": "mmproj"}, {}
    for part in [_vision(kind, rng)] * bool(kind) + [_audio(rng)] * hears:
        keys, tensors = keys | part[0], tensors | part[1]
    return _write(path, keys, tensors, "clip")


def seeing_model(folder, name, **options):
    """The paths of a model and its projector."""
    architecture, kind = KINDS[name]
    model = tiny_model(
        folder / "model.gguf",
        n_ctx_train=4096,
        architecture=architecture,
        markers=MARKERS,
        **options,
    )
    return model, tiny_projector(folder / "mmproj.gguf", kind)


KINDS = {
    "tiles": ("llama", "idefics3"),
    "m-rope": ("qwen2vl", "qwen2vl_merger"),
    "non-causal": ("gemma2", "gemma3"),
    "hybrid m-rope": ("qwen35", "qwen2vl_merger"),
}


def _vision(kind, rng):
    keys, tensors = _encoder("vision", "v", rng)
    sizes = {"image_size": SIDE, "patch_size": PATCH, "projector.scale_factor": 2}
    sizes |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "projector_type": kind}

    def patches():
        return _matrix(rng, (WIDTH, 3 * PATCH**2), 2.0).reshape(WIDTH, 3, PATCH, PATCH)

    tensors["v.patch_embd.weight"] = patches()
    if kind == "qwen2vl_merger":
        tensors["v.patch_embd.weight.1"] = patches()
        for name, rows in (("mm.0", 4 * WIDTH), ("mm.2", N_EMBD)):
            tensors |= _linear(name, rows, 4 * WIDTH, rng)
    else:
        tensors["v.position_embd.weight"] = _matrix(rng, ((SIDE // PATCH) ** 2, WIDTH), 1.0)
    if kind == "idefics3":
        sizes["preproc_image_size"] = 2 * SIDE
        tensors["mm.model.fc.weight"] = _matrix(rng, (N_EMBD, 4 * WIDTH), 1.0)
    if kind == "gemma3":
        tensors["mm.input_projection.weight"] = _matrix(rng, (WIDTH, N_EMBD), 1.0)
        tensors["mm.soft_emb_norm.weight"] = np.ones(WIDTH, np.float32)
    return keys | {f"clip.vision.{name}": value for name, value in sizes.items()}, tensors


def _audio(rng):
    keys, tensors = _encoder("audio", "a", rng)
    stack = 30
    sizes = {"projector_type": "ultravox", "num_mel_bins": N_MELS, "projector.stack_factor": stack}
    del tensors["a.blk.0.attn_k.bias"]
    for number, channels in ((1, N_MELS), (2, WIDTH)):
        kernel = _matrix(rng, (WIDTH, 3 * channels), 2.0).reshape(WIDTH, channels, 3)
        tensors[f"a.conv1d.{number}.weight"] = kernel.astype(np.float16)
        tensors[f"a.conv1d.{number}.bias"] = np.zeros((WIDTH, 1), np.float32)
    tensors |= {
        "a.position_embd.weight": _matrix(rng, (1500, WIDTH), 1.0),
        "mm.a.norm_pre.weight": np.ones(stack * WIDTH, np.float32),
        "mm.a.mlp.1.weight": _matrix(rng, (2 * N_FF, stack * WIDTH), 1.0),
        "mm.a.norm_mid.weight": np.ones(N_FF, np.float32),
        "mm.a.mlp.2.weight": _matrix(rng, (N_EMBD, N_FF), 1.0),
    }
    return keys | {f"clip.audio.{name}": value for name, value in sizes.items()}, tensors


def _encoder(sense, prefix, rng):
    sizes = {
        "embedding_length": WIDTH,
        "feed_forward_length": N_FF,
        "block_count": 1,
        "projection_dim": N_EMBD,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": 1e-6,
    }
    tensors = {}
    for name in ("blk.0.ln1", "blk.0.ln2", "post_ln"):
        tensors[f"{prefix}.{name}.weight"] = np.ones(WIDTH, np.float32)
        tensors[f"{prefix}.{name}.bias"] = np.zeros(WIDTH, np.float32)
    shapes = {f"attn_{name}": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    for name, shape in (shapes | {"ffn_up": (N_FF, WIDTH), "ffn_down": (WIDTH, N_FF)}).items():
        tensors |= _linear(f"{prefix}.blk.0.{name}", *shape, rng)
    keys = {f"clip.{sense}.{name}": value for name, value in sizes.items()}
    return keys | {f"clip.has_{sense}_encoder": True}, tensors


def _linear(name, rows, columns, rng):
    weight = _matrix(rng, (rows, columns), 1.0)
    return {f"{name}.weight": weight, f"{name}.bias": np.zeros(rows, np.float32)}


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def picture(seed, width=48, height=40):
    """A PNG file of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return saved(Image.fromarray(pixels))


def tone(hertz=440, seconds=1.0, rate=16000, format="WAV", channels=1):
    wave = np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * hertz / rate) / 2
    soundfile.write(file := io.BytesIO(), np.stack([wave] * channels, 1), rate, format=format)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def image_part(data):
    url = data if isinstance(data, str) else f"data:image/png;base64,{b64(data)}"
    return {"type": "image_url", "image_url": {"url": url}}


def audio_part(data):
    return {"type": "input_audio", "input_audio": {"data": b64(data), "format": "wav"}}


def text_part(text):
    return {"type": "text", "text": text}
