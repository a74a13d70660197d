"""The four clients: the inference calls and the admin calls, each blocking and for asyncio.

A client's `timeout` is the default for its calls, in seconds; None is no limit. `tls=True` trusts the
system's roots, `tls_ca` those in a file, and `tls_name` is the certificate's name if the address has another.
`metadata` goes with every call, and `channel_options` go to gRPC. With `retries`, a call waits for a
tokenizer, survives that many failures in a row, and resumes its stream, all within its timeout.
Admin calls are never retried, since a change whose reply was lost may have been made.
"""

import os

from shoal.client import admin, asynchronous, blocking, inference
from shoal.client.calls import DEFAULT_TIMEOUT, Endpoint
from shoal.client.channel_settings import ChannelOptions, Metadata
from shoal.client.tls import File, Tls


def _inference_defaults(address: str | None, key: str | None) -> tuple[str, str | None]:
    default = os.getenv("SHOAL_ADDRESS") or "127.0.0.1:50051"
    return default if address is None else address, key or _first_key("SHOAL_API_KEY")


def _admin_defaults(address: str | None, key: str | None) -> tuple[str, str | None]:
    default = os.getenv("SHOAL_ADMIN_ADDRESS") or "127.0.0.1:50052"
    return default if address is None else address, key or _first_key("SHOAL_ADMIN_KEY")


def _first_key(variable: str) -> str | None:
    """The variable may hold several keys, for a service that is started from the same shell."""
    return next(iter(os.getenv(variable, "").split()), None)


class Client(blocking.Connection):
    """Calls the models. The defaults are SHOAL_ADDRESS (or 127.0.0.1:50051) and SHOAL_API_KEY."""

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        tls: bool | None = None,
        tls_ca: File | None = None,
        tls_name: str | None = None,
        metadata: Metadata | None = None,
        channel_options: ChannelOptions | None = None,
        retries: int = 0,
    ) -> None:
        address, key = _inference_defaults(address, api_key)
        trust = Tls.choose(tls, tls_ca, tls_name)
        super().__init__(Endpoint(address, key, timeout, trust, metadata, channel_options, retries))

    generate = blocking.unary(inference.generate)
    stream = blocking.streaming(inference.generate)
    submit = blocking.submitting(inference.generate)
    embed = blocking.unary(inference.embed)
    rerank = blocking.unary(inference.rerank)
    tokenize = blocking.unary(inference.tokenize)
    detokenize = blocking.unary(inference.detokenize)
    abort = blocking.unary(inference.abort)
    get_model = blocking.unary(inference.get_model)
    list_models = blocking.unary(inference.list_models)


class AsyncClient(asynchronous.AsyncConnection):
    """`Client` for asyncio."""

    def __init__(
        self,
        address: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        tls: bool | None = None,
        tls_ca: File | None = None,
        tls_name: str | None = None,
        metadata: Metadata | None = None,
        channel_options: ChannelOptions | None = None,
        retries: int = 0,
    ) -> None:
        address, key = _inference_defaults(address, api_key)
        trust = Tls.choose(tls, tls_ca, tls_name)
        super().__init__(Endpoint(address, key, timeout, trust, metadata, channel_options, retries))

    generate = asynchronous.unary(inference.generate)
    stream = asynchronous.streaming(inference.generate)
    submit = asynchronous.submitting(inference.generate)
    embed = asynchronous.unary(inference.embed)
    rerank = asynchronous.unary(inference.rerank)
    tokenize = asynchronous.unary(inference.tokenize)
    detokenize = asynchronous.unary(inference.detokenize)
    abort = asynchronous.unary(inference.abort)
    get_model = asynchronous.unary(inference.get_model)
    list_models = asynchronous.unary(inference.list_models)


class Admin(blocking.Connection):
    """Controls the cluster. The defaults are SHOAL_ADMIN_ADDRESS (or 127.0.0.1:50052) and SHOAL_ADMIN_KEY."""

    def __init__(
        self,
        address: str | None = None,
        *,
        admin_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        tls: bool | None = None,
        tls_ca: File | None = None,
        tls_name: str | None = None,
        metadata: Metadata | None = None,
        channel_options: ChannelOptions | None = None,
    ) -> None:
        address, key = _admin_defaults(address, admin_key)
        trust = Tls.choose(tls, tls_ca, tls_name)
        super().__init__(Endpoint(address, key, timeout, trust, metadata, channel_options))

    get_cluster = blocking.unary(admin.get_cluster)
    flush_cache = blocking.unary(admin.flush_cache)
    update_weights = blocking.unary(admin.update_weights)
    pause = blocking.unary(admin.pause)
    resume = blocking.unary(admin.resume)
    release_memory = blocking.unary(admin.release_memory)
    abort_requests = blocking.unary(admin.abort_requests)
    configure = blocking.unary(admin.configure)
    prepare_grammar = blocking.unary(admin.prepare_grammar)
    profile = blocking.unary(admin.profile)
    drain = blocking.unary(admin.drain)
    load_adapter = blocking.unary(admin.load_adapter)
    unload_adapter = blocking.unary(admin.unload_adapter)
    move_name = blocking.unary(admin.move_name)
    retire_model = blocking.unary(admin.retire_model)
    get_operation = blocking.unary(admin.get_operation)
    list_operations = blocking.unary(admin.list_operations)
    list_requests = blocking.unary(admin.list_requests)


class AsyncAdmin(asynchronous.AsyncConnection):
    """`Admin` for asyncio."""

    def __init__(
        self,
        address: str | None = None,
        *,
        admin_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        tls: bool | None = None,
        tls_ca: File | None = None,
        tls_name: str | None = None,
        metadata: Metadata | None = None,
        channel_options: ChannelOptions | None = None,
    ) -> None:
        address, key = _admin_defaults(address, admin_key)
        trust = Tls.choose(tls, tls_ca, tls_name)
        super().__init__(Endpoint(address, key, timeout, trust, metadata, channel_options))

    get_cluster = asynchronous.unary(admin.get_cluster)
    flush_cache = asynchronous.unary(admin.flush_cache)
    update_weights = asynchronous.unary(admin.update_weights)
    pause = asynchronous.unary(admin.pause)
    resume = asynchronous.unary(admin.resume)
    release_memory = asynchronous.unary(admin.release_memory)
    abort_requests = asynchronous.unary(admin.abort_requests)
    configure = asynchronous.unary(admin.configure)
    prepare_grammar = asynchronous.unary(admin.prepare_grammar)
    profile = asynchronous.unary(admin.profile)
    drain = asynchronous.unary(admin.drain)
    load_adapter = asynchronous.unary(admin.load_adapter)
    unload_adapter = asynchronous.unary(admin.unload_adapter)
    move_name = asynchronous.unary(admin.move_name)
    retire_model = asynchronous.unary(admin.retire_model)
    get_operation = asynchronous.unary(admin.get_operation)
    list_operations = asynchronous.unary(admin.list_operations)
    list_requests = asynchronous.unary(admin.list_requests)
