"""What `shoal up` prints once its cluster is ready: the addresses, and a first command to try."""

import os
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from shoal.cli.commands.up.local_cluster import ASK_SECONDS, LocalCluster, reachable
from shoal.cli.input.flags import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from shoal.client import Model

_QUESTION = "Why is the sky blue?"
_EXAMPLE_BODIES = {
    "embedder": ("embeddings", f'{{"input": "{_QUESTION}"}}'),
    "reranker": ("rerank", f'{{"query": "{_QUESTION}", "documents": ["Air scatters blue light.", "Cats."]}}'),
}


def banner_for(cluster: LocalCluster) -> str:
    tokenizer, scheduler, served = cluster.tokenizer, cluster.scheduler, _served_models(cluster)
    names = [each.name for each in served] or cluster.names
    kinds = [each.kind for each in served]
    url = f"{'https' if tokenizer.tls_cert else 'http'}://{reachable(tokenizer.http_listen)}/v1"
    example = (
        _curl_example(cluster, url, kinds[0])
        if kinds and "generator" not in kinds
        else _generate_example(cluster)
    )
    return (
        f"\nShoal is ready, serving {', '.join(names)}\n"
        f"  inference  {tokenizer.listen}\n"
        f"  OpenAI API {url}\n"
        f"  admin      {scheduler.admin_listen}\n"
        f"  scheduler  {scheduler.scheduler_listen}\n"
        f"Ctrl-C stops it. In another terminal, try:\n  {shlex.join(example)}\n"
    )


def _served_models(cluster: LocalCluster) -> list["Model"]:
    """Leaves out adapters, and names that an earlier run left in the state without workers."""
    from shoal.client import Client, ShoalError

    port = cluster.inference_port()
    try:
        with Client(port.address, api_key=port.key, **port.tls_arguments()) as client:
            models = client.list_models(timeout=ASK_SECONDS)
    except ShoalError:  # The banner can do without them, and the cluster must not stop for it.
        return []
    in_use = [each for each in models if each.ready or each.name in cluster.names]
    return [each for each in in_use if not each.adapter_fingerprint]


def _generate_example(cluster: LocalCluster) -> list[str]:
    server, script = cluster.inference_port(), Path(sysconfig.get_path("scripts")) / "shoal"
    words = [str(script)] if script.exists() else [sys.executable, "-m", "shoal.cli"]
    words += ["generate", _QUESTION]
    if server.address != DEFAULT_ADDRESS or os.environ.get("SHOAL_ADDRESS"):
        words += ["--address", server.address]
    for flag, value in (("--tls-ca", server.tls_ca), ("--tls-name", server.tls_name)):
        words += [flag, value] if value else []
    return words + (["--api-key", "YOUR_KEY"] if server.key else [])


def _curl_example(cluster: LocalCluster, url: str, kind: str) -> list[str]:
    server, (path, body) = cluster.inference_port(), _EXAMPLE_BODIES[kind]
    words = ["curl", f"{url}/{path}", "-H", "Content-Type: application/json", "-d", body]
    words += ["--cacert", server.tls_ca] if server.tls_ca else []
    return words + (["-H", "Authorization: Bearer YOUR_KEY"] if server.key else [])
