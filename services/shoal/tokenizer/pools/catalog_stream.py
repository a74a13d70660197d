"""The stream on which the scheduler says what to serve, and this tokenizer says how far it has followed."""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

import grpc

from shoal.common.errors import Code, RequestError
from shoal.common.settings import TokenizerSettings
from shoal.rpc.reconnect import Key, stay_connected
from shoal.tokenizer.pools.directory import PoolDirectory
from shoal.v1.cluster_pb2 import Catalog, CatalogReport
from shoal.v1.inference_pb2 import AbortRequest

if TYPE_CHECKING:
    from shoal.v1.cluster_pb2_grpc import SchedulerServiceAsyncStub

log = logging.getLogger(__name__)

ABORT_SECONDS = 10.0


class CatalogStream:
    def __init__(self, settings: TokenizerSettings, directory: PoolDirectory) -> None:
        self._settings, self._directory = settings, directory
        self._stub_and_key: tuple[SchedulerServiceAsyncStub, Key] | None = None

    async def run(self) -> None:
        await stay_connected(self._settings, self._watch)

    async def abort(self, request: AbortRequest) -> bool:
        """Asks the scheduler to abort a request that another tokenizer took, in whichever pool."""
        if self._stub_and_key:
            stub, key = self._stub_and_key
            try:
                return (await stub.Abort(request, metadata=key, timeout=ABORT_SECONDS)).found
            except grpc.aio.AioRpcError as error:
                log.debug("an abort failed: %s", error.details())
        message = "this replica does not have the request, and the scheduler is away"
        raise RequestError(Code.UNAVAILABLE, message, reason="NO_SCHEDULER")

    async def _watch(self, stub: "SchedulerServiceAsyncStub", key: Key) -> None:
        call = stub.WatchCatalog(metadata=key)
        reporting = asyncio.create_task(self._send_reports(call))
        try:
            async for catalog in call:
                self._stub_and_key = stub, key
                self._directory.follow(catalog)
                self._directory.connected.set()
        finally:
            self._stub_and_key = None
            self._directory.connected.clear()
            reporting.cancel()

    async def _send_reports(self, call: "grpc.aio.StreamStreamCall[CatalogReport, Catalog]") -> None:
        changed, sent = self._directory.report_changed, None
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The reader sees a broken stream too.
            while True:
                changed.clear()
                if (report := self._directory.report()) != sent:
                    await call.write(sent := report)
                await changed.wait()
