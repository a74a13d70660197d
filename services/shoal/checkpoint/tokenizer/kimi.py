"""Makes a tokenizer.json of Kimi's tiktoken.model, without running the tokenizer's code in its repository.

The file holds only the tokens, each in base64 with its id. The rest is in that code: how a text is cut into
words, and how many special tokens follow. Shoal knows both only for Kimi, so it refuses other makers' files.
"""

import base64
import json
from pathlib import Path
from typing import Any

from shoal.checkpoint.files import Json, read_bytes, read_json
from shoal.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from shoal.common.errors import SetupError

TIKTOKEN_FILE = "tiktoken.model"
_CLASS = "tokenization_kimi.TikTokenTokenizer"
_SPECIAL_COUNT = 256
_LONGEST_TOKEN = 1024  # bytes. The search for a token's merges is quadratic.


def converted_files(folder: Path) -> dict[str, str]:
    """The text of tokenizer.json, and of a tokenizer_config.json that names no code."""
    config = read_json(folder / "tokenizer_config.json", optional=True)
    if _CLASS not in str(config.pop("auto_map", None)):
        raise SetupError(
            f"{folder / TIKTOKEN_FILE} needs its repository's own code, which Shoal does not run;"
            " only Kimi's is read without it. Save the tokenizer as tokenizer.json"
        )
    try:
        tokenizer = _tokenizer_json(
            read_bytes(folder / TIKTOKEN_FILE), config.get("added_tokens_decoder", {})
        )
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SetupError(f"cannot load the tokenizer in {folder}: its files garble {error}") from None
    config["tokenizer_class"] = "TokenizersBackend"
    return {"tokenizer.json": tokenizer, "tokenizer_config.json": json.dumps(config)}


def _tokenizer_json(lines: bytes, named: Json) -> str:
    from tokenizers import AddedToken
    from transformers.convert_slow_tokenizer import TikTokenConverter  # Slow to import.

    pairs = (line.split() for line in lines.splitlines() if line)
    ids = {base64.b64decode(token, validate=True): int(number) for token, number in pairs}
    if sorted(ids.values()) != list(range(len(ids))) or max(map(len, ids)) > _LONGEST_TOKEN:
        raise ValueError(f"the tokens, which must be numbered from 0 and have at most {_LONGEST_TOKEN} bytes")
    (words,) = PRE_TOKENIZERS["kimi-k2"].splits
    converter: Any = TikTokenConverter(pattern=words)  # type: ignore[no-untyped-call]
    converter.load_tiktoken_bpe = lambda _: ids  # Its own reader needs the tiktoken package.
    tokenizer = converter.converted()
    for number in range(len(ids), len(ids) + _SPECIAL_COUNT):
        token = named.get(str(number), {"content": f"<|reserved_token_{number}|>"})
        tokenizer.add_tokens(
            [AddedToken(token["content"], special=token.get("special", True), normalized=False)]
        )
        if tokenizer.token_to_id(token["content"]) != number:
            raise ValueError(f"the token {token['content']!r}, which has two ids")
    return str(tokenizer.to_str())
