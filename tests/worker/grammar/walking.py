"""Drives grammars without a model."""

import json
import random
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from shoal.runtime.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.engine.guide import Guide
from shoal.worker.grammar.compiler import Grammars
from shoal.worker.grammar.guides import Grammar

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STOP, OTHER_STOP = 2, 0
WIDTH = 49_250  # wider than any tokenizer here, and not a multiple of 32


@cache
def smol_folder() -> Path:
    hf_hub_download(MODEL, "tokenizer_config.json")
    return Path(hf_hub_download(MODEL, "tokenizer.json")).parent


def schema(value: Any) -> pb.Constraint:
    return pb.Constraint(json_schema=json.dumps(value))


def allowed_ids(guide: Guide, tokens: list[int]) -> list[int]:
    return np.flatnonzero(np.unpackbits(guide.allowed(tokens).view(np.uint8), bitorder="little")).tolist()


class Walker:
    def __init__(self, folder: Path, width: int = WIDTH, stops: Sequence[int] = (STOP, OTHER_STOP)) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.grammars = Grammars(folder, width, stops, timeout=120)
        self.stops = set(stops)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        """The visible text."""
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    async def accepts(self, constraint: pb.Constraint, text: str, reasoning_end: str = "") -> bool:
        """Whether the output may stop after `text`."""
        guide = (await self.grammars.get(constraint)).guide(reasoning_end)
        try:
            return not self.stops.isdisjoint(allowed_ids(guide, self.encode(text)))
        except RequestError as error:
            if error.code != Code.INVALID_ARGUMENT:
                raise
            return False

    async def outputs(self, constraint: pb.Constraint, count: int = 8, limit: int = 600) -> list[list[int]]:
        """Those of `count` seeded random walks that stop within `limit` tokens. At least one must."""
        grammar = await self.grammars.get(constraint)
        walks = [self._walk(grammar, random.Random(seed), limit) for seed in range(count)]
        stopped = [walk for walk in walks if walk is not None]
        assert stopped
        return stopped

    async def texts(self, constraint: pb.Constraint, count: int = 8) -> list[str]:
        return [self.decode(output) for output in await self.outputs(constraint, count)]

    def _walk(self, grammar: Grammar, rng: random.Random, limit: int) -> list[int] | None:
        guide, tokens = grammar.guide(), []
        closers = [self.tokenizer.token_to_id(character) for character in '"}],']
        while len(tokens) < limit:
            bits = np.unpackbits(guide.allowed(tokens).view(np.uint8), bitorder="little")
            ending = [token for token in (*self.stops, *closers) if token is not None and bits[token]]
            token = int(rng.choice(ending if ending and rng.random() < 0.4 else np.flatnonzero(bits)))
            if token in self.stops:
                return tokens
            tokens.append(token)
        return None
