"""The load generator: the same greedy, streamed requests over gRPC or OpenAI's HTTP API."""

import asyncio
import json
import random
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp

from shoal.cli.commands.bench.figures import Measurement, summarize
from shoal.cli.commands.bench.workloads import HIGHEST_TOKEN, BenchRequest, Workload
from shoal.cli.input.flags import TlsFlags
from shoal.cli.input.models import find_model
from shoal.cli.output.terminal import CommandError, note
from shoal.client import AsyncClient, ShoalError


class RequestFailed(Exception):
    pass


@dataclass(frozen=True)
class GrpcTarget:
    client: AsyncClient
    model: str | None
    vocab_size: int

    async def ask(self, request: BenchRequest, start: float) -> Measurement:
        first = None
        try:
            stream = self.client.stream(
                request.prompt,
                max_tokens=request.output_tokens,
                temperature=0,
                ignore_eos=request.schema is None,
                json_schema=request.schema,
                model=self.model,
                cache_salt=request.cache_salt,
            )
            async for _ in stream:
                first = first or time.perf_counter()
        except ShoalError as error:
            raise RequestFailed(str(error)) from None
        end, result = time.perf_counter(), await stream.result()
        _check(request, result.text, result.finish_reason)
        return Measurement(
            input_tokens=result.usage.prompt_tokens,
            cached_tokens=result.usage.cached_tokens,
            output_tokens=result.usage.completion_tokens,
            first_token=(first or end) - start,
            latency=end - start,
        )


@dataclass(frozen=True)
class HttpTarget:
    session: aiohttp.ClientSession
    root: str
    model: str
    tls_name: str | None
    vocab_size: int = HIGHEST_TOKEN

    async def ask(self, request: BenchRequest, start: float) -> Measurement:
        chat = isinstance(request.prompt[0], dict)
        url = f"{self.root}/chat/completions" if chat else f"{self.root}/completions"
        body = {
            "model": self.model,
            "messages" if chat else "prompt": request.prompt,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **({"json_schema": request.schema} if request.schema else {"ignore_eos": True}),
            **({"cache_salt": request.cache_salt} if request.cache_salt else {}),
        }
        text, first, finish_reason, usage = "", None, None, None
        async with _request(self.session, "POST", url, self.tls_name, json=body) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = json.loads(line[5:].decode(errors="replace"))
                if event.get("error"):
                    raise RequestFailed(json.dumps(event["error"])[:300])
                usage = event.get("usage") or usage
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    # A chat's role may be announced before any token has been made.
                    if "role" not in delta or any(delta[key] for key in delta if key != "role"):
                        first = first or time.perf_counter()
                    text += choice.get("text") or ""
                    finish_reason = choice.get("finish_reason") or finish_reason
            end = time.perf_counter()
            _check(request, text, finish_reason)
            if not usage:
                raise RequestFailed("the server sent no token counts")
            return Measurement(
                input_tokens=usage["prompt_tokens"],
                cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
                output_tokens=usage["completion_tokens"],
                first_token=(first or end) - start,
                latency=end - start,
            )


Target = GrpcTarget | HttpTarget


@asynccontextmanager
async def _request(
    session: aiohttp.ClientSession, method: str, url: str, tls_name: str | None, **options: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    try:
        async with session.request(method, url, server_hostname=tls_name, **options) as response:
            if response.status != 200:
                reason = " ".join((await response.text(errors="replace")).split())[:300]
                raise RequestFailed(f"{url} answered {response.status}: {reason}")
            yield response
    except aiohttp.InvalidURL:
        raise RequestFailed(f"{url} is not a valid URL") from None
    except aiohttp.ClientResponseError:
        raise RequestFailed(f"{url} did not answer in HTTP; is that the right port?") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RequestFailed(f"{url}: {str(error) or 'timed out'}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RequestFailed(f"{url} did not answer in OpenAI's form: {error!r}") from None


def _check(request: BenchRequest, text: str, finish_reason: str | None) -> None:
    """A server that cuts an answer short, or ignores the schema, must not look fast."""
    if finish_reason not in ("stop", "length"):
        raise RequestFailed(f"the answer did not finish (finish reason: {finish_reason})")
    if request.schema is None:
        return
    try:
        conforms = text.lstrip().startswith("{") and (
            finish_reason == "length" or json.loads(text).keys() == request.schema["properties"].keys()
        )
    except ValueError:
        conforms = False
    if not conforms:
        raise RequestFailed("the answer does not follow the schema")


@asynccontextmanager
async def connect(
    server: str, key: str | None, model: str | None, timeout: float, tls: TlsFlags | None = None
) -> AsyncIterator[Target]:
    """A URL is an OpenAI-style server, with or without its /v1. Anything else is Shoal's gRPC address."""
    tls = tls or TlsFlags()
    if not server.startswith(("http://", "https://")):
        async with AsyncClient(server, api_key=key, timeout=timeout, **tls.tls_arguments()) as client:
            described = await client.get_model(model)
            if model is None and described.kind != "generator":
                described = find_model(await client.list_models(), None, "generator") or described
            yield GrpcTarget(client, model, described.vocab_size)
        return
    trust = tls.trust()
    if trust and server.startswith("http://"):
        raise CommandError(f"--url {server}: with TLS, the URL begins with https://")
    name = trust.name if trust else None
    root = re.sub(r"(/v1)?((/chat)?/completions)?/*$", "/v1", server, count=1)
    async with aiohttp.ClientSession(
        # Reusing a connection races with the server closing it, which would count as its failure.
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=trust.context() if trust else True),
        headers={"authorization": f"Bearer {key}"} if key else None,
        timeout=aiohttp.ClientTimeout(total=timeout),
    ) as session:
        if model is None:
            try:
                async with _request(session, "GET", f"{root}/models", name) as response:
                    listed = (await response.json(content_type=None))["data"]
                    generators = [each for each in listed if each.get("kind", "generator") == "generator"]
                    model = (generators or listed)[0]["id"]
            except RequestFailed as error:
                raise CommandError(f"cannot learn the model's name: {error}") from None
        yield HttpTarget(session, root, model, name)


async def warm_up(target: Target) -> None:
    """One short request, which pays for whatever the server does only once."""
    workload = Workload(name="warm-up", requests=1, concurrency=1, input_tokens=8, output_tokens=4)
    try:
        await target.ask(next(workload.plan(random.getrandbits(64), target.vocab_size)), time.perf_counter())
    except RequestFailed as error:
        raise CommandError(f"the warm-up request failed: {error}") from None


async def measure(target: Target, workload: Workload, seed: int) -> dict[str, Any]:
    measurements: list[Measurement] = []
    errors: list[str] = []
    slots = asyncio.Semaphore(workload.concurrency or workload.requests)

    async def ask(request: BenchRequest, arrival: float) -> None:
        try:
            measurements.append(await target.ask(request, arrival))
        except RequestFailed as error:
            if not errors:
                note(f"{workload.name}: a request failed, and the run goes on: {error}")
            errors.append(str(error))
        finally:
            slots.release()

    times, start = workload.times(seed), time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for request in workload.plan(seed, target.vocab_size):
            # A request that is sent late is timed from when it was due, or a slow server would look quick.
            due = start + next(times) if times else None
            await asyncio.sleep(due - time.perf_counter() if due else 0)
            await slots.acquire()
            group.create_task(ask(request, due or time.perf_counter()))
    return summarize(workload, measurements, errors, time.perf_counter() - start)
