"""`shoal health`: the standard gRPC health check, for containers and scripts."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from shoal.cli.input.flags import DEFAULT_ADDRESS, TlsFlags
from shoal.cli.input.signatures import grouped
from shoal.cli.output.terminal import CommandError

if TYPE_CHECKING:
    from shoal.client.tls import Tls


def probe(address: str, service: str, timeout: float, tls: "Tls | None") -> str | None:
    """Returns what is wrong, or None when the service is SERVING."""
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

    from shoal.client import ShoalError, blocking
    from shoal.client.calls import Call, Endpoint

    def check() -> Call[str]:
        request, names = HealthCheckRequest(service=service), HealthCheckResponse.ServingStatus
        path = "/grpc.health.v1.Health/Check"
        return Call(path, request, HealthCheckResponse, lambda it: names.Name(it.status), None)

    with blocking.Connection(Endpoint(address, None, timeout, tls)) as connection:
        try:
            status = blocking.Method(connection, check)()
        except ShoalError as error:
            unknown = error.code is grpc.StatusCode.NOT_FOUND
            return f"{address} has no service named {service}" if unknown else str(error)
    return None if status == "SERVING" else f"{service or 'the server'} at {address} is {status}"


@grouped
def health(
    *,
    address: Annotated[str, Option(metavar="HOST:PORT", help="Any of the gRPC ports.")] = DEFAULT_ADDRESS,
    service: Annotated[
        str, Option(metavar="NAME", help="Such as shoal.v1.InferenceService, for readiness. Unset: liveness.")
    ] = "",
    timeout: Annotated[float, Option(min=0, max=3600, metavar="SECONDS", help="How long to wait.")] = 5,
    tls: TlsFlags,
) -> None:
    """Exit with 0 if a service is healthy, and with 1 if not."""
    if problem := probe(address, service, timeout, tls.trust()):
        raise CommandError(problem)
    print("SERVING")
