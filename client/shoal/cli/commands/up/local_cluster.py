"""The settings of a local cluster, and what `shoal up` asks of that cluster while it starts."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from shoal.cli.commands.health import probe
from shoal.common.addresses import is_wildcard, split_address
from shoal.common.settings import PublicSettings, SchedulerSettings, TokenizerSettings, WorkerSettings

if TYPE_CHECKING:
    from shoal.client import Cluster

_PROBE_SECONDS = 1.0
ASK_SECONDS = 10.0


def reachable(address: str) -> str:
    host, port = split_address(address)
    return f"127.0.0.1:{port}" if is_wildcard(host) else address


class LocalPort(NamedTuple):
    """How this machine reaches a port, trusting only the cluster's own certificate."""

    address: str
    key: str | None
    tls_ca: str | None = None
    tls_name: str | None = None

    def tls_arguments(self) -> dict[str, Any]:
        """Gives every TLS argument, so that SHOAL_TLS variables meant for another cluster have no effect."""
        if not self.tls_ca:
            return {"tls": False}
        name = self.tls_name or split_address(self.address)[0].strip("[]")
        return {"tls": True, "tls_ca": self.tls_ca, "tls_name": name}


def _port(settings: PublicSettings, listen: str, keys: str | None) -> LocalPort:
    address, key = reachable(listen), keys and keys.split("\n")[0]
    if not (settings.tls_cert and settings.tls_key):
        return LocalPort(address, key)
    from shoal.rpc.tls import public_names

    names = public_names(settings.tls_cert, settings.tls_key)
    name = None if split_address(address)[0] in names else names[0].replace("*", "shoal")
    return LocalPort(address, key, str(Path(settings.tls_cert).absolute()), name)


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

    def inference_port(self) -> LocalPort:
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
                return admin.get_cluster(timeout=ASK_SECONDS)
        except ShoalError:
            return None
