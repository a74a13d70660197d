"""Tiny quantized checkpoints that the formats' own tools wrote, and ways to change them."""

import json
from pathlib import Path
from typing import Any

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.weights import Checkpoint

FIXTURES = Path(__file__).parent / "checkpoint" / "quantization" / "fixtures"


def open_checkpoint(folder: Path) -> Checkpoint:
    return Checkpoint(folder, read_spec(folder))


def change_quantization(folder: Path, fields: dict[str, Any] | None) -> None:
    """Sets fields of config.json's quantization_config. None removes it."""
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = fields and (config.get("quantization_config") or {}) | fields
    (folder / "config.json").write_text(json.dumps(config))
