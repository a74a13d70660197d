"""Converts a RequestError to and from the Failure message that carries it between services."""

from shoal.common.errors import Code, RequestError
from shoal.v1.cluster_pb2 import Failure


def failure_of(job_id: int, error: RequestError) -> Failure:
    return Failure(
        id=job_id,
        code=error.code,
        message=str(error).encode(errors="replace").decode(),
        reason=error.reason,
        retry_after_seconds=error.retry_after,
    )


def error_of(failure: Failure) -> RequestError:
    return RequestError(Code(failure.code), failure.message, failure.reason, failure.retry_after_seconds)
