"""Sends one request over gRPC or HTTP, and interrupts it if the mix says so."""

import asyncio
import json
from dataclasses import dataclass, replace

import aiohttp

from benchmarks.soak.http_apis import PATHS, answer_in, body_of
from benchmarks.soak.mix import Request
from shoal.client import AsyncClient, ShoalError

PATIENCE = 120.0  # seconds, after which a request that nobody interrupted has failed
_OUTCOMES = {
    "INVALID_ARGUMENT": "refused",
    "NOT_FOUND": "not found",
    "DEADLINE_EXCEEDED": "timed out",
    "CANCELLED": "aborted",
    400: "refused",
    404: "not found",
    499: "aborted",
}


@dataclass
class Outcome:
    """`name` is "answered", "failed", "cancelled" or one of `_OUTCOMES`. `detail` is the answer or error."""

    name: str
    detail: object = None


class Callers:
    def __init__(self, client: AsyncClient, session: aiohttp.ClientSession) -> None:
        self._client, self._session = client, session

    async def send(
        self, request: Request, request_id: str, streamed: bool, interrupt_after: float
    ) -> Outcome:
        timeout = interrupt_after if request.ending == "timed out" else PATIENCE
        over = self._over_grpc if request.api == "grpc" else self._over_http
        call = asyncio.create_task(over(request, request_id, streamed, timeout))
        if request.ending == "cancelled" and not streamed:  # A stream is closed after its first piece.
            await asyncio.wait([call], timeout=interrupt_after)
            if call.cancel():
                await asyncio.wait([call])
                return Outcome("cancelled")
        elif request.ending == "aborted":
            # An abort waits to be accepted for as long as its request did, so it follows closely.
            await asyncio.sleep(interrupt_after / 50)
            return await self._abort(call, request_id)
        return await call

    async def _abort(self, call: asyncio.Task[Outcome], request_id: str) -> Outcome:
        found, outcome = await asyncio.gather(self._client.abort(request_id), call, return_exceptions=True)
        if error := next((each for each in (found, outcome) if isinstance(each, BaseException)), None):
            return Outcome("failed", repr(error))
        return Outcome("aborted") if found and outcome.name == "answered" else outcome

    async def _over_grpc(self, request: Request, request_id: str, streamed: bool, timeout: float) -> Outcome:
        options = {"model": request.model, "request_id": request_id, "timeout": timeout, **request.options}
        try:
            if request.method == "embed":
                return Outcome("answered", (await self._client.embed(request.prompt, **options)).vectors)
            if request.method == "rerank":
                ranking = await self._client.rerank(documents=request.prompt, **options)
                return Outcome("answered", ranking.results)
            if streamed and request.ending == "cancelled":
                async with self._client.stream(request.prompt, **options) as stream:
                    await anext(stream)
                return Outcome("cancelled")
            if streamed:
                result = await self._client.stream(request.prompt, **options).result()
            else:
                result = await self._client.generate(request.prompt, **options)
        except ShoalError as error:
            return Outcome(_OUTCOMES.get(error.code.name, "failed"), f"{error.code.name}: {error}")
        # A call's id and the weights' version label differ from one time to the next.
        completions = [
            replace(each, weights=(), tool_calls=[(call.name, call.arguments) for call in each.tool_calls])
            for each in result.completions
        ]
        return Outcome("answered", (completions, result.prompt.logprobs))

    async def _over_http(self, request: Request, request_id: str, streamed: bool, timeout: float) -> Outcome:
        body = body_of(request) | {"request_id": request_id} | ({"stream": True} if streamed else {})
        try:
            async with asyncio.timeout(timeout), self._session.post(PATHS[request.api], json=body) as reply:
                if streamed and request.ending == "cancelled" and reply.status == 200:
                    await reply.content.readany()
                    reply.close()
                    return Outcome("cancelled")
                content = await reply.read()
        except TimeoutError:
            return Outcome("timed out")
        except aiohttp.ClientError as error:
            return Outcome("failed", repr(error))
        if reply.status != 200:
            return Outcome(_OUTCOMES.get(reply.status, "failed"), f"{reply.status}: {content.decode()}")
        if (ignored := reply.headers.get("shoal-ignored")) and "unknown field" not in request.features:
            return Outcome("failed", f"the server ignored {ignored}")
        events = [line[6:] for line in content.splitlines() if line.startswith(b"data: {")]
        replies = [json.loads(each) for each in (events if streamed else [content])]
        if any(each.get("error") or each.get("type") == "response.failed" for each in replies):
            return Outcome("failed", replies[-1])
        return Outcome("answered", answer_in(request.api, replies))
