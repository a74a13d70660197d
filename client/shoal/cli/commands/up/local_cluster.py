"""The settings of a local cluster, and what `shoal up` asks of that cluster while it starts."""

import os
import shlex
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal.cli.commands.health import probe
from shoal.cli.input.flags import DEFAULT_ADDRESS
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


class _Port(NamedTuple):
    """How this machine reaches a port, trusting only the cluster's own certificate."""

    address: str
    key: str | None
    tls_ca: str | None = None
    tls_name: str | None = None

    def tls_arguments(self) -> dict[str, Any]:
        """Complete, so that no SHOAL_TLS variable that was set for another cluster fills them in."""
        if not self.tls_ca:
            return {"tls": False}
        name = self.tls_name or split_address(self.address)[0].strip("[]")
        return {"tls": True, "tls_ca": self.tls_ca, "tls_name": name}


def _port(settings: PublicSettings, listen: str, keys: str | None) -> _Port:
    address, key = reachable(listen), keys and keys.split("\n")[0]
    if not (settings.tls_cert and settings.tls_key):
        return _Port(address, key)
    from shoal.rpc.tls import public_names

    names = public_names(settings.tls_cert, settings.tls_key)
    name = None if split_address(address)[0] in names else names[0].replace("*", "shoal")
    return _Port(address, key, str(Path(settings.tls_cert).absolute()), name)


class LocalCluster(NamedTuple):
    tokenizer: TokenizerSettings
    scheduler: SchedulerSettings
    workers: list[WorkerSettings]

    @property
    def models(self) -> list[str]:
        return self.tokenizer.model.split("\n")

    @property
    def names(self) -> list[str]:
        return [each.served_model_name or each.model for each in self.tokenizer.each_model()]

    def inference_port(self) -> _Port:
        return _port(self.tokenizer, self.tokenizer.listen, self.tokenizer.api_key)

    def has_its_pools(self) -> bool:
        """Until the tokenizer has listed several models, the scheduler takes workers of only one."""
        return len(self.models) == 1 or bool((status := self._status()) and len(status.pools) > 1)

    def is_ready(self) -> bool:
        """Whether the tokenizer takes requests, and each of its names leads to a worker that has started."""
        from shoal.client.tls import Tls

        server = self.inference_port()
        tls = Tls.trusting(server.tls_ca, server.tls_name) if server.tls_ca else None
        if probe(server.address, "shoal.v1.InferenceService", _PROBE_SECONDS, tls):
            return False
        if len(self.models) == 1:
            return True
        if (status := self._status()) is None:
            return False
        started = {each.pool for each in status.workers if each.state != "starting"}
        names = set(self.names)
        return all(pool.name in started for pool in status.pools if names.intersection(pool.served_names))

    def _status(self) -> "Cluster | None":
        from shoal.client import Admin, ShoalError

        port = _port(self.scheduler, self.scheduler.admin_listen, self.scheduler.admin_key)
        try:
            with Admin(port.address, admin_key=port.key, **port.tls_arguments()) as admin:
                return admin.get_cluster(timeout=_ASK_SECONDS)
        except ShoalError:
            return None

    def banner(self) -> str:
        tokenizer, scheduler, served = self.tokenizer, self.scheduler, self._served_models()
        names = [each.name for each in served] or self.names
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
        """Leaves out adapters, and names that an earlier run left in the state without workers."""
        from shoal.client import Client, ShoalError

        port = self.inference_port()
        try:
            with Client(port.address, api_key=port.key, **port.tls_arguments()) as client:
                models = client.list_models(timeout=_ASK_SECONDS)
        except ShoalError:  # The banner can do without them, and the cluster must not stop for it.
            return []
        in_use = [each for each in models if each.ready or each.name in self.names]
        return [each for each in in_use if not each.adapter_fingerprint]

    def _generate(self) -> list[str]:
        server, script = self.inference_port(), Path(sysconfig.get_path("scripts")) / "shoal"
        words = [str(script)] if script.exists() else [sys.executable, "-m", "shoal.cli"]
        words += ["generate", _QUESTION]
        if server.address != DEFAULT_ADDRESS or os.environ.get("SHOAL_ADDRESS"):
            words += ["--address", server.address]
        for flag, value in (("--tls-ca", server.tls_ca), ("--tls-name", server.tls_name)):
            words += [flag, value] if value else []
        return words + (["--api-key", "YOUR_KEY"] if server.key else [])

    def _curl(self, url: str, kind: str) -> list[str]:
        server, (path, body) = self.inference_port(), _EXAMPLE_BODIES[kind]
        words = ["curl", f"{url}/{path}", "-H", "Content-Type: application/json", "-d", body]
        words += ["--cacert", server.tls_ca] if server.tls_ca else []
        return words + (["-H", "Authorization: Bearer YOUR_KEY"] if server.key else [])
