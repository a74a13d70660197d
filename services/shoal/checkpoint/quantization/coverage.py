"""Which scheme a `quantization_config` promises for each matrix. It serves only to estimate sizes.

Loading never relies on it: there, a matrix's own tensors show its scheme.
"""

import re
from collections.abc import Iterable, Sequence

from shoal.checkpoint.files import Json
from shoal.checkpoint.quantization.config import distinct_schemes
from shoal.checkpoint.quantization.scheme import Scheme
from shoal.models.config import ModelConfig

# Each tool has its own name for the list of modules that it left in floats.
_IGNORE_LISTS = ("modules_to_not_convert", "ignore", "ignored_layers", "exclude_modules")
_NEVER = "(?!)"


class Coverage:
    """Takes the fields of a `quantization_config` that has been accepted. A bad pattern is a ValueError.

    A module is given as all the names that a checkpoint may have for it, without ".weight".
    """

    def __init__(self, fields: Json) -> None:
        self._fields = fields = fields | ModelConfig(fields).nested("quantization")  # as ModelOpt nests them
        self._ignored = _any_of(each for key in _IGNORE_LISTS for each in _strings(fields, key))
        # Rules for the modules that they name. The first that matches decides.
        self._rules: list[tuple[re.Pattern[str], Scheme | None]] = []
        self._linear: Scheme | None = None  # for the linear layers that no rule names
        self._embedding: Scheme | None = None
        if fields.get("quant_method") == "compressed-tensors":
            self._read_groups()
        elif fields.get("quant_algo") == "MIXED_PRECISION":
            for name, layer in ModelConfig(fields).nested("quantized_layers").items():
                self._rules.append((_any_of([name]), self._scheme({"quantized_layers": {name: layer}})))
        else:
            self._read_overrides()
        # These two tools quantize every linear layer that they are not told to ignore. Others spare the head.
        takes_all = fields.get("quant_method", "modelopt") in ("compressed-tensors", "modelopt")
        self._head = self._linear if takes_all or fields.get("lm_head") else None

    def of_linear(self, names: Sequence[str]) -> Scheme | None:
        return self._find(names, self._linear)

    def of_head(self, names: Sequence[str]) -> Scheme | None:
        return self._find(names, self._head)

    def of_embedding(self, names: Sequence[str]) -> Scheme | None:
        return self._find(names, self._embedding)

    def _find(self, names: Sequence[str], usual: Scheme | None) -> Scheme | None:
        if any(map(self._ignored.search, names)):
            return None
        return next((scheme for pattern, scheme in self._rules if any(map(pattern.search, names))), usual)

    def _read_groups(self) -> None:
        """A group's targets are modules' names, or the names of torch's classes."""
        for name, group in ModelConfig(self._fields).nested("config_groups").items():
            targets, scheme = _strings(group, "targets"), self._scheme({"config_groups": {name: group}})
            self._rules.append((_any_of(targets), scheme))
            if "Linear" in targets:
                self._linear = self._linear or scheme
            if "Embedding" in targets:
                self._embedding = self._embedding or scheme

    def _read_overrides(self) -> None:
        """GPTQModel's `dynamic` and AutoRound's `extra_config` change fields for the modules of a regex."""
        self._linear = self._scheme({})
        for key in ("dynamic", "extra_config"):
            for name, changes in ModelConfig(self._fields).nested(key).items():
                changes = changes or {}
                in_floats = name.startswith("-:") or changes.get("bits") in (16, 32)
                pattern = _any_of(["re:" + name.removeprefix("+:").removeprefix("-:")])
                self._rules.append((pattern, None if in_floats else self._scheme(changes | {key: None})))

    def _scheme(self, changes: Json) -> Scheme | None:
        """The first scheme of the config with these changes."""
        return next(iter(distinct_schemes(self._fields | changes | {"quantization": None})), None)


def _strings(fields: Json, key: str) -> list[str]:
    values = fields.get(key) or []
    if not isinstance(values, list) or not all(isinstance(each, str) for each in values):
        raise ValueError(f"{key} must be a list of strings")
    return values


def _any_of(patterns: Iterable[str]) -> re.Pattern[str]:
    """A pattern is a regular expression after "re:", and otherwise whole parts of a name, with any *."""
    expressions = []
    for pattern in patterns:
        if pattern.startswith("re:"):
            expressions.append(f"^(?:{pattern.removeprefix('re:')})")
        else:
            expressions.append(r"(?<![^.])" + ".*".join(map(re.escape, pattern.split("*"))) + r"(?![^.])")
    try:
        return re.compile("|".join(expressions) or _NEVER)
    except re.error as error:
        raise ValueError(f"a pattern for modules' names is not a regular expression: {error.msg}") from None
