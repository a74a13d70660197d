"""`shoal health`: the standard gRPC health check, for containers and scripts."""

from typing import Annotated

from typer import Option

from shoal.cli.flags import DEFAULT_ADDRESS
from shoal.cli.terminal import CommandError
from shoal.runtime.addresses import split_address


def probe(address: str, service: str, timeout: float) -> str | None:
    """What is wrong, or None when the service is SERVING."""
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address, options) as channel:
        check = channel.unary_unary(
            "/grpc.health.v1.Health/Check",
            HealthCheckRequest.SerializeToString,
            HealthCheckResponse.FromString,
        )
        try:
            status = check(HealthCheckRequest(service=service), timeout=timeout).status
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.NOT_FOUND:
                return f"{address} has no service named {service}"
            return f"{address} does not answer ({error.code().name})"
    name = HealthCheckResponse.ServingStatus.Name(status)
    return None if name == "SERVING" else f"{service or 'the server'} at {address} is {name}"


def health(
    address: Annotated[str, Option(metavar="HOST:PORT", help="Any of the gRPC ports.")] = DEFAULT_ADDRESS,
    service: Annotated[
        str, Option(metavar="NAME", help="Such as shoal.v1.InferenceService, for readiness. Unset: liveness.")
    ] = "",
    timeout: Annotated[float, Option(min=0, max=3600, metavar="SECONDS", help="How long to wait.")] = 5,
) -> None:
    """Exit with 0 if a service is healthy, and with 1 if not."""
    try:
        split_address(address)
    except ValueError as error:
        raise CommandError(f"--address {address}: {error}") from None
    if problem := probe(address, service, timeout):
        raise CommandError(problem)
    print("SERVING")
