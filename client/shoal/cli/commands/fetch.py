"""`shoal fetch`: downloads a model ahead of its use."""

import logging
from typing import Annotated

from typer import Option

from shoal.cli.output.terminal import requiring_server_extra
from shoal.common.settings import DEFAULT_MODEL, TokenizerSettings


def fetch(
    model: Annotated[
        str, Option(metavar="NAME_OR_FOLDER", help="A model hub name, with :TAG for a GGUF model.")
    ] = DEFAULT_MODEL,
    revision: Annotated[
        str | None, Option("--revision", metavar="REVISION", help="Its commit, tag or branch. Unset: main.")
    ] = None,
    random_weights: Annotated[bool, Option("--random-weights", help="Leave out the weights.")] = False,
) -> None:
    """Download a model into the cache, and print its folder or its GGUF file."""
    from shoal.checkpoint import hub

    logging.basicConfig(format="%(message)s")
    hub.log.setLevel(logging.INFO)
    with requiring_server_extra():
        # SHOAL_MODEL may list a tokenizer's several models.
        for each in TokenizerSettings(model=model.strip("\n") or model, revision=revision).each_model():
            print(hub.fetch(each.source, weights=not random_weights))
