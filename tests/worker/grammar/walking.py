"""Drives grammars without a model, and without processes of their own."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from shoal.common.constraints import TOOLS_HEADER
from shoal.common.errors import Code, RequestError
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.messages import Preamble
from shoal.worker.grammar.sandbox.matchers import CompiledGrammar, compile_constraint
from shoal.worker.grammar.sandbox.positions import Position
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary

STOP, OTHER_STOP = 2, 0
WIDTH = 49_250  # wider than any tokenizer here, and not a multiple of 32


def schema(value: Any) -> pb.Constraint:
    return pb.Constraint(json_schema=json.dumps(value))


def as_lark(value: Any) -> pb.Constraint:
    return pb.Constraint(ebnf=f"start: %json {json.dumps(value, indent=1)}")


def as_tag(value: Any) -> pb.Constraint:
    structure = {"begin": "<f>", "schema": value, "end": "</f>"}
    return pb.Constraint(structural_tag=json.dumps({"structures": [structure], "triggers": ["<f"]}))


def as_tools(lenient: bool = True, **tools: Any) -> pb.Constraint:
    """Any number of calls, each written as `name(arguments)`."""
    rules = [TOOLS_HEADER, f"start: ({' | '.join(tools)})+"]
    for name, value in tools.items():
        marked = value | {"x-guidance": {"tool": name, "lenient": lenient}}
        rules.append(f'{name}: "{name}(" %json {json.dumps(marked)} ")"')
    return pb.Constraint(ebnf="\n".join(rules))


def position_after(
    grammar: CompiledGrammar, tokens: list[int], reasoning_end: str = "", **preamble: Any
) -> Position:
    position = Position(grammar, Preamble(reasoning_end, **preamble))
    position.advance(tokens)
    return position


def allowed_ids(
    grammar: CompiledGrammar, tokens: list[int], reasoning_end: str = "", **preamble: Any
) -> list[int]:
    mask = position_after(grammar, tokens, reasoning_end, **preamble).allowed()
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


class LocalGrammars:
    def __init__(self, vocabulary: GrammarVocabulary) -> None:
        self._vocabulary = vocabulary

    async def get(self, constraint: pb.Constraint) -> CompiledGrammar:
        return compile_constraint(self._vocabulary, constraint, private=False)


class Walker:
    def __init__(self, folder: Path, width: int = WIDTH, stops: Sequence[int] = (STOP, OTHER_STOP)) -> None:
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.grammars = LocalGrammars(GrammarVocabulary(folder, width, stops))
        self.stops = set(stops)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        """The visible text."""
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    async def accepts(
        self, constraint: pb.Constraint, text: str, reasoning_end: str = "", **preamble: Any
    ) -> bool:
        """Whether the output may stop after `text`."""
        grammar = await self.grammars.get(constraint)
        try:
            return not self.stops.isdisjoint(
                allowed_ids(grammar, self.encode(text), reasoning_end, **preamble)
            )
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

    def _walk(self, grammar: CompiledGrammar, rng: random.Random, limit: int) -> list[int] | None:
        position, tokens = Position(grammar), []
        closers = [self.tokenizer.token_to_id(character) for character in '"}],']
        while len(tokens) < limit:
            bits = np.unpackbits(position.allowed().view(np.uint8), bitorder="little")
            ending = [token for token in (*self.stops, *closers) if token is not None and bits[token]]
            token = int(rng.choice(ending if ending and rng.random() < 0.4 else np.flatnonzero(bits)))
            if token in self.stops:
                return tokens
            tokens.append(token)
            position.advance([token])
        return None
