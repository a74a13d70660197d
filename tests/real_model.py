"""The published model that the tests run."""

from functools import cache

from huggingface_hub import hf_hub_download

from shoal.checkpoint import hub
from shoal.common.errors import SetupError

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FILES = "config.json generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json"
_FILES += " vocab.json merges.txt model.safetensors"


@cache
def fetch_real_model():
    try:
        return hub.fetch(REAL_MODEL, weights=True)
    except SetupError:
        # Some mirrors of the hub serve a model's files, but not the list of them that `hub.fetch` asks for.
        # The weights come last, so that another test process never takes a partial copy for a whole one.
        for name in _FILES.split():
            hf_hub_download(REAL_MODEL, name)
        return hub.fetch(REAL_MODEL, weights=True)
