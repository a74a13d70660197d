"""The HTTP endpoints, which translate requests to and from the `FrontDoor`."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from aiohttp import web

from shoal.apis.endpoints import ENDPOINTS, ApiEndpoint
from shoal.apis.errors import ErrorShape, anthropic_error, openai_error
from shoal.apis.json_text import Json, array_text, encode
from shoal.apis.messages.body import read_token_count
from shoal.apis.query import ParsedBody, TokenQuery
from shoal.apis.reply import Totals, total_usage
from shoal.apis.responses.body import read_input_token_count
from shoal.apis.tokens import read_detokenize, read_tokenize
from shoal.tokenizer.api.http.body import read_query
from shoal.tokenizer.api.http.exchange import Exchange, HttpError, HttpInterceptor, Serve
from shoal.tokenizer.api.http.streaming import EventStream, choice_of, gather_or_cancel
from shoal.tokenizer.api.http.unknown_fields import UnknownFields
from shoal.tokenizer.cost.budget import COPIES_BYTES, Budget, Reservation
from shoal.tokenizer.requests.front_door import FrontDoor

A = TypeVar("A", bound=ParsedBody)

_SLICE_TOKENS = 4_096  # written between two turns of the event loop


class HttpRoutes:
    def __init__(self, front_door: FrontDoor, interceptor: HttpInterceptor, unknown: UnknownFields) -> None:
        self._front_door, self._interceptor, self._unknown = front_door, interceptor, unknown
        self._copies = Budget("the parameters of lists of prompts", COPIES_BYTES, headroom=0)
        self._created = datetime.now(UTC).replace(microsecond=0)
        count_response = partial(self._count, read_input_token_count, {"object": "response.input_tokens"})
        self._post_routes: dict[str, tuple[Serve, ErrorShape]] = {
            **{path: (partial(self._generate, each), each.error) for path, each in ENDPOINTS.items()},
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
        """The answer is written inside the `generate` block, so that a drain waits for it."""
        front_door = self._front_door
        with (
            Reservation(front_door.arriving) as arriving,
            Reservation(self._copies) as copies,
            Reservation(front_door.accepted) as kept,
        ):
            query = await self._read(endpoint.read, exchange, arriving)
            copies.resize(query.copied_bytes)
            kept.resize(query.kept_bytes)
            requests = await front_door.background.run(query.copied_bytes, lambda: query.requests)
            async with front_door.generate(
                requests, exchange.call, query.stream, query.repeats_prompt
            ) as running:
                arriving.resize(0)
                reply = endpoint.reply(query, front_door.name, front_door.vocabulary.pieces)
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

    async def _count(self, read: Callable[[object], TokenQuery], head: Json, exchange: Exchange) -> None:
        with Reservation(self._front_door.arriving) as reservation:
            ids = await self._encode(await self._read(read, exchange, reservation), exchange)
        await exchange.answer([encode(head | {"input_tokens": len(ids)})])

    async def _tokenize(self, exchange: Exchange) -> None:
        with Reservation(self._front_door.arriving) as reservation:
            query = await self._read(read_tokenize, exchange, reservation)
            ids = await self._encode(query, exchange)
            reservation.resize(reservation.size + 4 * len(ids))  # The ids are held until the caller reads.
            await exchange.answer(self._tokens_text(ids, query.spells_tokens))

    def _tokens_text(self, ids: Sequence[int], spelled: bool) -> Iterator[str]:
        def sliced(show: Callable[[int], object]) -> Iterator[str]:
            starts = range(0, len(ids), _SLICE_TOKENS)
            return array_text(list(map(show, ids[start : start + _SLICE_TOKENS])) for start in starts)

        yield encode({"count": len(ids), "max_model_len": self._front_door.context_length})[:-1]
        yield ',"tokens":'
        yield from sliced(int)
        yield ',"token_strs":'
        yield from sliced(self._front_door.vocabulary.backend.id_to_token) if spelled else ["null"]
        yield "}"

    async def _detokenize(self, exchange: Exchange) -> None:
        with Reservation(self._front_door.arriving) as reservation:
            query = await self._read(read_detokenize, exchange, reservation)
            self._front_door.check_model(query.model)
            text = (await self._front_door.detokenize(query.request)).text
            reservation.resize(reservation.size + 2 * len(text))  # as text and as JSON
            await exchange.answer(
                [await self._front_door.background.run(len(text), partial(encode, {"prompt": text}))]
            )

    async def _read(self, read: Callable[[object], A], exchange: Exchange, reservation: Reservation) -> A:
        query = await read_query(exchange, read, reservation)
        exchange.names = query.names
        self._unknown.handle(query.unknown, exchange)
        return query

    async def _encode(self, query: TokenQuery, exchange: Exchange) -> Sequence[int]:
        self._front_door.check_model(query.model)
        return await self._front_door.tokenize(query.request, exchange.call)

    async def _models(self, exchange: Exchange) -> None:
        name = self._front_door.name
        page = {"has_more": False, "first_id": name, "last_id": name}
        listing = page if exchange.speaks_anthropic else {"object": "list"}
        await exchange.answer([encode({**listing, "data": [self._model_card(exchange)]})])

    async def _model(self, exchange: Exchange) -> None:
        self._front_door.check_model(exchange.request.match_info["model"])
        await exchange.answer([encode(self._model_card(exchange))])

    def _model_card(self, exchange: Exchange) -> Json:
        name, context = self._front_door.name, self._front_door.context_length
        if exchange.speaks_anthropic:
            card = {"id": name, "type": "model", "display_name": name, "lifecycle": "active"}
            return card | {"created_at": self._created.isoformat(), "max_input_tokens": context}
        card = {"id": name, "object": "model", "owned_by": "shoal"}
        return card | {"created": int(self._created.timestamp()), "max_model_len": context}

    async def _no_route(self, exchange: Exchange) -> None:
        method, path = exchange.request.method, exchange.request.path
        if path in self._post_routes:
            exchange.response.headers["Allow"] = "POST"
            raise HttpError(405, f"{path} takes POST, not {method}")
        known = ", ".join(f"POST {each}" for each in self._post_routes)
        raise HttpError(404, f"there is no {method} {path[:200]}; there are {known} and GET /v1/models")
