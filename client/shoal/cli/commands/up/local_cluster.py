"""The settings of a local cluster, and what `shoal up` asks of that cluster while it starts."""

import os
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal.cli.commands.health import probe
from shoal.cli.input.flags import DEFAULT_ADDRESS, AdminPortFlags, InferenceFlags
from shoal.common.addresses import is_wildcard, split_address
from shoal.common.settings import PublicSettings, SchedulerSettings, TokenizerSettings, WorkerSettings

if TYPE_CHECKING:
    from shoal.client import Cluster, Model

_PROBE_SECONDS = 1.0
_ASK_SECONDS = 10.0
_QUESTION = "Why is the sky blue?"
_EXAMPLE_BODIES = {
    "embedder": ("embeddings", f'{{"input": "{_QUESTION}"}}'),
    "reranker": ("rerank", f'{{"query": "{_QUESTION}", "documents": ["Air scatters blue light.", "Cats."]}}'),
}


def reachable(address: str) -> str:
    host, port = split_address(address)
    return f"127.0.0.1:{port}" if is_wildcard(host) else address


def _trust(settings: PublicSettings, address: str) -> dict[str, Any]:
    """The TLS flags with which this machine reaches a port, trusting only the cluster's own certificate."""
    if not (settings.tls_cert and settings.tls_key):
        return {}
    from shoal.rpc.tls import public_names

    names = public_names(settings.tls_cert, settings.tls_key)
    name = None if split_address(address)[0] in names else names[0].replace("*", "shoal")
    return {"tls_ca": str(Path(settings.tls_cert).absolute()), "tls_name": name}


def _first(keys: str | None) -> str | None:
    return keys and keys.split("\n")[0]


class LocalCluster(NamedTuple):
    tokenizer: TokenizerSettings
    scheduler: SchedulerSettings
    workers: list[WorkerSettings]

    @property
    def models(self) -> list[str]:
        return self.tokenizer.model.split("\n")

    def inference_port(self) -> InferenceFlags:
        address = reachable(self.tokenizer.listen)
        trust = _trust(self.tokenizer, address)
        return InferenceFlags(address=address, api_key=_first(self.tokenizer.api_key), **trust)

    def has_its_pools(self) -> bool:
        """Until the tokenizer has listed several models, the scheduler takes workers of only one."""
        return len(self.models) == 1 or bool((status := self._status()) and len(status.pools) > 1)

    def is_ready(self) -> bool:
        """Whether the tokenizer takes requests, and each of the models has a worker that has started."""
        server = self.inference_port()
        if probe(server.address, "shoal.v1.InferenceService", _PROBE_SECONDS, server.trust()):
            return False
        if len(self.models) == 1:
            return True
        if (status := self._status()) is None:
            return False
        started = {each.pool for each in status.workers if each.state != "starting"}
        return all(pool.name in started for pool in status.pools if pool.name in self.models)

    def _status(self) -> "Cluster | None":
        from shoal.client import ShoalError

        address = reachable(self.scheduler.admin_listen)
        trust = _trust(self.scheduler, address)
        port = AdminPortFlags(admin_address=address, admin_key=_first(self.scheduler.admin_key), **trust)
        try:
            with port.connect(_ASK_SECONDS) as admin:
                return admin.get_cluster()
        except ShoalError:
            return None

    def banner(self) -> str:
        tokenizer, scheduler, served = self.tokenizer, self.scheduler, self._served_models()
        names = [each.name for each in served] or [
            each.served_model_name or each.model for each in tokenizer.each_model()
        ]
        kinds = [each.kind for each in served]
        url = f"{'https' if tokenizer.tls_cert else 'http'}://{reachable(tokenizer.http_listen)}/v1"
        example = self._curl(url, kinds[0]) if kinds and "generator" not in kinds else self._generate()
        return (
            f"\nShoal is ready, serving {', '.join(names)}\n"
            f"  inference  {tokenizer.listen}\n"
            f"  OpenAI API {url}\n"
            f"  admin      {scheduler.admin_listen}\n"
            f"  scheduler  {scheduler.scheduler_listen}\n"
            f"Ctrl-C stops it. In another terminal, try:\n  {shlex.join(example)}\n"
        )

    def _served_models(self) -> list["Model"]:
        from shoal.client import ShoalError

        try:
            with self.inference_port().connect(_ASK_SECONDS) as client:
                return [each for each in client.list_models() if not each.adapter_fingerprint]
        except ShoalError:  # The banner can do without them, and the cluster must not stop for it.
            return []

    def _generate(self) -> list[str]:
        server, script = self.inference_port(), Path(sysconfig.get_path("scripts")) / "shoal"
        words = [str(script)] if script.exists() else [sys.executable, "-m", "shoal.cli"]
        words += ["generate", _QUESTION]
        if server.address != DEFAULT_ADDRESS or os.environ.get("SHOAL_ADDRESS"):
            words += ["--address", server.address]
        for flag, value in (("--tls-ca", server.tls_ca), ("--tls-name", server.tls_name)):
            words += [flag, value] if value else []
        return words + (["--api-key", "YOUR_KEY"] if server.api_key else [])

    def _curl(self, url: str, kind: str) -> list[str]:
        server, (path, body) = self.inference_port(), _EXAMPLE_BODIES[kind]
        words = ["curl", f"{url}/{path}", "-H", "Content-Type: application/json", "-d", body]
        words += ["--cacert", server.tls_ca] if server.tls_ca else []
        return words + (["-H", "Authorization: Bearer YOUR_KEY"] if server.api_key else [])
