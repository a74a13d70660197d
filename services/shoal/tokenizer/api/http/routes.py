"""The HTTP endpoints, which translate requests to and from the `FrontDoor`."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from aiohttp import web

from shoal.apis.endpoints import ENDPOINTS, POOLING_ENDPOINTS, ApiEndpoint, PoolingEndpoint
from shoal.apis.errors import ErrorShape, anthropic_error, openai_error
from shoal.apis.json_text import Json, array_text, encode
from shoal.apis.messages.body import read_token_count
from shoal.apis.query import ParsedBody, Query, TokenQuery
from shoal.apis.reply import Totals, total_usage
from shoal.apis.responses.body import read_input_token_count
from shoal.apis.tokens import read_detokenize, read_tokenize
from shoal.tokenizer.api.http.body import read_query
from shoal.tokenizer.api.http.exchange import Exchange, HttpError, HttpInterceptor, Serve
from shoal.tokenizer.api.http.model_cards import ModelCards
from shoal.tokenizer.api.http.streaming import EventStream, choice_of, gather_or_cancel
from shoal.tokenizer.api.http.unknown_fields import UnknownFields
from shoal.tokenizer.cost.budget import Reservation
from shoal.tokenizer.front_door.door import FrontDoor, NamingRequest
from shoal.tokenizer.pools.directory import BoundModel
from shoal.tokenizer.pools.served_model import ServedModel
from shoal.v1 import inference_pb2 as pb

A = TypeVar("A", bound=ParsedBody)

_SLICE_TOKENS = 4_096  # written between two turns of the event loop


class HttpRoutes:
    def __init__(self, front_door: FrontDoor, interceptor: HttpInterceptor, unknown: UnknownFields) -> None:
        self._front_door, self._interceptor, self._unknown = front_door, interceptor, unknown
        self._cards = ModelCards()
        count_response = partial(self._count, read_input_token_count, {"object": "response.input_tokens"})
        self._post_routes: dict[str, tuple[Serve, ErrorShape]] = {
            **{path: (partial(self._generate, each), each.error) for path, each in ENDPOINTS.items()},
            **{
                path: (partial(self._embed_or_rerank, each), each.error)
                for path, each in POOLING_ENDPOINTS.items()
            },
            "/v1/responses/input_tokens": (count_response, openai_error),
            "/v1/messages/count_tokens": (partial(self._count, read_token_count, {}), anthropic_error),
            "/tokenize": (self._tokenize, openai_error),
            "/detokenize": (self._detokenize, openai_error),
        }

    def routes(self) -> list[web.RouteDef]:
        handler = self._interceptor.handler
        return [
            *(web.post(path, handler("POST", path, *served)) for path, served in self._post_routes.items()),
            web.get("/v1/models", handler("GET", "/v1/models", self._models)),
            web.get("/v1/models/{model:.+}", handler("GET", "/v1/models/{model}", self._model)),
            web.route("*", "/{path:.*}", handler("HTTP", "unknown", self._no_route)),
        ]

    async def _generate(self, endpoint: ApiEndpoint, exchange: Exchange) -> None:
        with Reservation(self._front_door.arriving) as arriving:
            query = await self._read(endpoint.read, exchange, arriving)
            async with self._bind(query.shared, exchange, arriving) as model:
                await self._answer(endpoint, query, model, exchange, arriving)

    async def _answer(
        self,
        endpoint: ApiEndpoint,
        query: Query,
        model: BoundModel,
        exchange: Exchange,
        arriving: Reservation,
    ) -> None:
        """The answer is written inside the `generate` block, so that a drain waits for it."""
        front_door, served = self._front_door, model.served
        with Reservation(served.copies) as copies, Reservation(front_door.accepted, served.share) as kept:
            copies.resize(query.copied_bytes)
            kept.resize(query.kept_bytes)
            requests = await front_door.background.run(query.copied_bytes, lambda: query.requests)
            async with front_door.generate(
                model, requests, exchange.call, query.stream, query.repeats_prompt
            ) as running:
                arriving.resize(0)
                reply = endpoint.reply(query, model.choice.name, served.vocabulary.pieces)
                if query.stream:
                    await EventStream(exchange, reply, running).run()
                    return
                await gather_or_cancel(generation.wait_until_done() for generation in running)
                choices = (
                    choice_of(number, generation, delta)
                    for number, generation in enumerate(running)
                    for delta in generation.take_all()
                )
                usage = total_usage(each.usage() for each in running)
                totals = Totals(usage, [each.diagnostics for each in running])
                await exchange.answer(reply.whole_text(choices, totals))

    async def _embed_or_rerank(self, endpoint: PoolingEndpoint, exchange: Exchange) -> None:
        front_door = self._front_door
        with Reservation(front_door.arriving) as arriving:
            query = await self._read(endpoint.read, exchange, arriving)
            async with self._bind(query.request, exchange, arriving) as model:
                query.check_token_limits(model.served.context_length)
                async with front_door.embed_or_rerank(model, query.request, exchange.call, arriving) as reply:
                    await exchange.answer(endpoint.write(query, reply))

    async def _count(self, read: Callable[[object], TokenQuery], head: Json, exchange: Exchange) -> None:
        """These routes count a chat's tokens, so without a name they mean the model that would answer it."""
        with Reservation(self._front_door.arriving) as reservation:
            request = (await self._read(read, exchange, reservation)).request
            async with self._bind(pb.GenerateRequest(model=request.model), exchange, reservation) as model:
                ids = await self._front_door.tokenize(model, request, exchange.call)
        await exchange.answer([encode(head | {"input_tokens": len(ids)})])

    async def _tokenize(self, exchange: Exchange) -> None:
        with Reservation(self._front_door.arriving) as reservation:
            query = await self._read(read_tokenize, exchange, reservation)
            async with self._bind(query.request, exchange, reservation) as model:
                ids = await self._front_door.tokenize(model, query.request, exchange.call)
            reservation.resize(reservation.size + 4 * len(ids))  # The ids are held until the caller reads.
            await exchange.answer(_tokens_text(model.served, ids, query.spells_tokens))

    async def _detokenize(self, exchange: Exchange) -> None:
        with Reservation(self._front_door.arriving) as reservation:
            query = await self._read(read_detokenize, exchange, reservation)
            async with self._bind(query.request, exchange, reservation) as model:
                text = (await self._front_door.detokenize(model, query.request)).text
            reservation.resize(reservation.size + 2 * len(text))  # as text and as JSON
            await exchange.answer(
                [await self._front_door.background.run(len(text), partial(encode, {"prompt": text}))]
            )

    async def _read(self, read: Callable[[object], A], exchange: Exchange, reservation: Reservation) -> A:
        query = await read_query(exchange, read, reservation)
        exchange.names = query.names
        self._unknown.handle(query.unknown, exchange)
        return query

    @asynccontextmanager
    async def _bind(
        self, request: NamingRequest, exchange: Exchange, arriving: Reservation
    ) -> AsyncIterator[BoundModel]:
        async with self._front_door.bind(request, arriving.size) as model:
            exchange.model = model.served
            yield model

    async def _models(self, exchange: Exchange) -> None:
        listing = self._cards.listing(self._front_door.list_models(), exchange.speaks_anthropic)
        await exchange.answer([encode(listing)])

    async def _model(self, exchange: Exchange) -> None:
        request = pb.GetModelRequest(model=exchange.request.match_info["model"])
        model = await self._front_door.describe_model(request)
        card = self._cards.card(model, self._front_door.list_models(), exchange.speaks_anthropic)
        await exchange.answer([encode(card)])

    async def _no_route(self, exchange: Exchange) -> None:
        method, path = exchange.request.method, exchange.request.path
        if path in self._post_routes:
            exchange.response.headers["Allow"] = "POST"
            raise HttpError(405, f"{path} takes POST, not {method}")
        known = ", ".join(f"POST {each}" for each in self._post_routes)
        raise HttpError(404, f"there is no {method} {path[:200]}; there are {known} and GET /v1/models")


def _tokens_text(model: ServedModel, ids: Sequence[int], spelled: bool) -> Iterator[str]:
    def sliced(show: Callable[[int], object]) -> Iterator[str]:
        starts = range(0, len(ids), _SLICE_TOKENS)
        return array_text(list(map(show, ids[start : start + _SLICE_TOKENS])) for start in starts)

    yield encode({"count": len(ids), "max_model_len": model.context_length})[:-1]
    yield ',"tokens":'
    yield from sliced(int)
    yield ',"token_strs":'
    yield from sliced(model.vocabulary.backend.id_to_token) if spelled else ["null"]
    yield "}"
