"""The pretrained models that tests use. As a script, it downloads them to Hugging Face's cache."""

import contextlib

import huggingface_hub
import pytest

DISTILBERT = "distilbert/distilbert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
_FILES = ["config.json", "model.safetensors", "tokenizer*.json", "vocab.txt"]


def folder_of(name):
    """The tests may run without a network, so the cache comes first."""
    for local in (True, False):
        with contextlib.suppress(OSError):
            return huggingface_hub.snapshot_download(
                name, allow_patterns=_FILES, local_files_only=local
            )
    return pytest.skip(f"{name} cannot be downloaded; run `make pretrained` with a network")


if __name__ == "__main__":
    for name in (DISTILBERT, MINILM, RESNET):
        huggingface_hub.snapshot_download(name, allow_patterns=_FILES)
