"""A tokenizer that holds each request's output, and sends it again whenever an attempt ends."""

import asyncio
from dataclasses import dataclass, field

from shoal.v1 import cluster_pb2 as pb


@dataclass
class Request:
    id: int
    length: int
    priority: int
    attempt: int = 0
    accepted: bool = False
    tokens: list = field(default_factory=list)  # the fingerprint of the weights that made each


class Tokenizer:
    def __init__(self, world):
        self.open, self._world, self._count = {}, world, 0
        self._scheduler = self._tokenizer_stream = None

    def submit(self, length, priority):
        self._count += 1
        self.open[self._count] = request = Request(self._count, length, priority)
        self._send(request)

    def cancel(self, request):
        del self.open[request.id]
        if self._connected():
            self._scheduler.dispatcher.close(pb.Close(id=request.id))
            self._scheduler.dispatcher.dispatch()

    async def serve(self, scheduler):
        await asyncio.sleep(self._world.chance.uniform(0.05, 1))
        self._scheduler = scheduler
        self._tokenizer_stream = scheduler.dispatcher.tokenizers.connect("", follows_catalog=True)
        for request in self.open.values():
            self._send(request)
        while notices := await self._tokenizer_stream.notices.take():
            for notice in notices:
                self._take(notice)

    def _connected(self):
        return self._scheduler and self._scheduler.alive

    def _send(self, request):
        if self._connected():
            request.attempt += 1
            job = pb.Job(id=request.id, attempt=request.attempt, request_id=str(request.id), sequences=1)
            job.priority, job.resumed, job.prompt_tokens = request.priority, request.accepted, 10
            job.max_tokens, job.output_tokens = request.length, len(request.tokens)
            job.weights_fingerprint = request.tokens[-1] if request.tokens else ""
            self._scheduler.dispatcher.submit(job, self._tokenizer_stream)
            self._scheduler.dispatcher.dispatch()

    def _take(self, notice):
        if request := self.open.get(notice.accepted):
            request.accepted = True
        if (request := self.open.get(notice.returned.id)) and notice.returned.attempt == request.attempt:
            self._world.promises.request_moves(notice.returned.reason)
            self._send(request)
        if request := self.open.get(notice.failure.id):
            self._world.promises.request_fails(request, notice.failure)
            self.cancel(request)
        outputs = pb.Outputs.FromString(notice.outputs)
        for output in outputs.items:
            if (request := self.open.get(output.id)) and output.attempt == request.attempt:
                self._world.promises.token_arrives(request, output.offset)
                request.tokens.append(outputs.weights_fingerprint)
                if len(request.tokens) == request.length:
                    self.cancel(request)
