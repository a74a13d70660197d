"""Finds the model that a command's requests will reach."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shoal.cli.output.terminal import CommandError, first_few

if TYPE_CHECKING:
    from shoal.client import Client, Model

_NAMES_SHOWN = 10


def served_models(client: "Client") -> Sequence["Model"]:
    """A tokenizer of release 0.1.0 cannot list its one model."""
    from shoal.client import ShoalError

    try:
        return client.list_models(timeout=30)
    except ShoalError as error:
        if error.code.name != "UNIMPLEMENTED":
            raise
        return [client.get_model(timeout=30)]


def find_model(models: Sequence["Model"], name: str | None, kind: str) -> "Model | None":
    """The model of that name or, without a name, the first of that kind, as the server chooses."""
    return next((each for each in models if (each.name == name if name else each.kind == kind)), None)


def require_model(models: Sequence["Model"], name: str) -> "Model":
    if model := find_model(models, name, ""):
        return model
    raise CommandError(f"--model {name}: the cluster serves only {_listed(models)}")


def require_generator(client: "Client", name: str | None) -> "Model":
    model = client.get_model(name, timeout=30)
    if model.kind == "generator":
        return model
    if name:
        raise CommandError(f"--model {name}: this {model.kind} does not generate text")
    models = served_models(client)
    if generator := find_model(models, None, "generator"):
        return generator
    raise CommandError(f"no model of the cluster generates text: it serves only {_listed(models)}")


def _listed(models: Sequence["Model"]) -> str:
    return first_few([each.name for each in models], _NAMES_SHOWN)
