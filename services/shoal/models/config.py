"""Checked access to the fields of config.json, or of another config. A ValueError names any bad field."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# A multimodal config describes its decoder under text_config, but these fields of the outer config hold.
_OUTER_FIELDS = ("architectures", "model_type", "tie_word_embeddings", "eos_token_id", "quantization_config")


class ModelConfig:
    """A field that is null counts as absent, and takes no default from `with_defaults`.

    The difference matters: Mistral's window is 4,096 when it is left out, and there is none when it is null.
    """

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields

    def text_model(self) -> "ModelConfig":
        """The config of the decoder, whether the checkpoint is multimodal or not."""
        outer = {key: self.get(key) for key in _OUTER_FIELDS if self.has(key)}
        return ModelConfig({**self._fields, **self.nested("text_config"), **outer})

    def text_model_type(self, meanings: Mapping[str, T], default: str) -> T:
        """The meaning of the text model's type, in a multimodal family that may hold one of several."""
        return _meaning(
            "text_config's model_type", self.nested("text_config").get("model_type", default), meanings
        )

    def architectures(self) -> list[str]:
        named = self.get("architectures") or []
        return list(map(str, named if isinstance(named, list) else [named]))

    def with_defaults(self, **defaults: object) -> "ModelConfig":
        return ModelConfig({**defaults, **self._fields})

    def with_values(self, **values: object) -> "ModelConfig":
        return ModelConfig({**self._fields, **values})

    def has(self, key: str) -> bool:
        return self._fields.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        """The value as it is written, unchecked."""
        return self._fields[key] if self.has(key) else default

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def number(self, key: str, default: float | None = None) -> float:
        if (value := self.get(key, default)) is None:
            raise ValueError(f"{key} is missing")
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
            raise ValueError(f"{key} must be a positive number, not {value!r}")
        return float(value)

    def numbers(self, key: str) -> tuple[float, ...]:
        """A list of one or more positive numbers."""
        if not isinstance(values := self.get(key), list) or not values:
            raise ValueError(f"{key} must be a list of positive numbers")
        return tuple(ModelConfig({key: value}).number(key) for value in values)

    def count(self, key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
        """A whole number from 1 up. With a default of 0, it may be 0 too."""
        if default == 0 and self.get(key, 0) == 0:
            return 0
        value = self.number(key, default)
        if value != math.floor(value) or value > most:
            raise ValueError(f"{key} must be a whole number up to {most:,}, not {value:g}")
        return int(value)

    def choice(self, key: str, meanings: Mapping[Any, T], default: object = None) -> T:
        return _meaning(key, self.get(key, default), meanings)

    def per_layer(self, key: str, meanings: Mapping[Any, T], layers: int) -> list[T] | None:
        """The meaning of each entry in a list that has one for each layer. None if the field is absent."""
        if (values := self.get(key)) is None:
            return None
        if not isinstance(values, list) or len(values) < layers:
            raise ValueError(f"{key} must be a list with an entry for each of the {layers} layers")
        return [_meaning(key, value, meanings) for value in values[:layers]]

    def layer_numbers(self, key: str) -> list[int]:
        """A list of some layers, which is empty if the field is absent."""
        if not isinstance(numbers := self.get(key, []), list):
            raise ValueError(f"{key} must be a list, not {numbers!r}")
        return numbers

    def layer_overrides(self, layer: int, *supported: str) -> dict[str, Any]:
        """The fields that per_layer_config changes for one layer. Its keys may have leading zeros."""
        every = {key.lstrip("0") or "0": each for key, each in self.nested("per_layer_config").items()}
        if not isinstance(fields := every.get(str(layer), {}), dict):
            raise ValueError(f"per_layer_config must have an object for layer {layer}, not {fields!r}")
        if others := sorted(fields.keys() - supported):
            raise ValueError(f"{others[0]} in per_layer_config is not supported")
        return fields

    def nested(self, key: str) -> dict[str, Any]:
        """The fields of a nested object. An absent object has none."""
        if not isinstance(value := self.get(key, {}), dict):
            raise ValueError(f"{key} must be an object, not {value!r}")
        return value

    def refuse(self, *keys: str) -> None:
        """Raises if one of these options is on. They would change the answers, and are not implemented."""
        for key in keys:
            if self.flag(key):
                raise ValueError(f"{key} is not supported")

    def require(self, **implemented: object) -> None:
        """Raises unless each option is absent, or has the one value that Shoal implements."""
        for key, value in implemented.items():
            if self.get(key, value) != value:
                raise ValueError(f"{key} {self.get(key)!r} is not supported; only {value!r} is")


def _meaning(key: str, value: object, meanings: Mapping[Any, T]) -> T:
    for known, meaning in meanings.items():
        if value == known:
            return meaning
    raise ValueError(f"the {key} {value!r} is not supported; these are: {', '.join(map(str, meanings))}")
