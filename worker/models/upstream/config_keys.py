"""Keeps the keys of config.json that transformers 5 drops as it loads them.

The converter is written for transformers 4, and reads keys such as GPT-NeoX's `rotary_pct`.
That version cannot be installed beside the hub's client that slotpool needs.
"""

import importlib
import json
from pathlib import Path
from typing import Any


def keep_config_keys() -> None:
    """Have `AutoConfig` return every key of the file, in this process."""
    auto_config = importlib.import_module("transformers").AutoConfig
    load = auto_config.from_pretrained

    def load_with_all_keys(folder: str | Path, *arguments: Any, **options: Any) -> Any:
        config = load(folder, *arguments, **options)
        _restore_keys(config, json.loads(Path(folder, "config.json").read_bytes()))
        return config

    auto_config.from_pretrained = load_with_all_keys


def _restore_keys(config: Any, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if not hasattr(config, key):
            setattr(config, key, value)
        elif isinstance(value, dict) and hasattr(getattr(config, key), "model_type"):
            _restore_keys(getattr(config, key), value)  # a nested config, such as text_config
