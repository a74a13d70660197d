"""Commands for a worker of release 0.1.0, which serves until a rolling upgrade replaces it."""

from shoal.scheduler.dispatch.worker_handle import Ask
from shoal.v1.cluster_pb2 import Command, CommandResult, Weights


def for_first_release(ask: Ask) -> Ask:
    """A 0.1.0 worker reads its weights from three plain fields, and never says which weights it holds."""

    async def translate(command: Command, timeout: float) -> CommandResult:
        if not command.HasField("become"):
            return await ask(command, timeout)
        desired, weights = command.become, command.become.weights
        desired.weights_source = weights.source
        desired.weights_fingerprint = weights.fingerprint
        desired.weights_version = weights.version
        result = await ask(command, timeout)
        result.held.CopyFrom(weights if result.success and not desired.released else Weights())
        return result

    return translate
