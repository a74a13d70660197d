"""Sends the mix from many callers at once, and judges how each request ended."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from random import Random

import aiohttp

from benchmarks.soak.callers import Callers, Outcome
from benchmarks.soak.control import Control, ControlFailed
from benchmarks.soak.mix import GUEST, Request, draw_request
from shoal.client import AsyncClient, ShoalError
from tests.harness import Cluster

REPEATED_SHARE = 0.2
REQUESTS_PER_CONTROL_ACTION = 250


class Traffic:
    def __init__(self, cluster: Cluster, control: Control, seed: int, requests: int) -> None:
        self.features: Counter[str] = Counter()  # of the requests that ended as they were meant to
        self.outcomes: Counter[str] = Counter()
        self.compared = 0
        self.problems: list[str] = []
        self._cluster, self._control, self._seed = cluster, control, seed
        self._repeated_requests = 1 + requests // 50  # So each of them comes about ten times.
        self._usual_seconds = 0.1  # a moving average of the time to an answer
        self._first_answers: dict[tuple[str, str | None], object] = {}

    async def send(self, numbers: range, concurrency: int) -> None:
        """Returns when all have ended, and the connections are closed."""
        url, unsent = f"http://{self._cluster.tokenizer.settings['http_listen']}", iter(numbers)
        async with (
            AsyncClient(self._cluster.address) as client,
            aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session,
            asyncio.TaskGroup() as tasks,
        ):
            for _ in range(concurrency):
                tasks.create_task(self._keep_calling(Callers(client, session), unsent))

    async def _keep_calling(self, callers: Callers, unsent: Iterator[int]) -> None:
        for number in unsent:
            if number % REQUESTS_PER_CONTROL_ACTION == REQUESTS_PER_CONTROL_ACTION // 2:
                try:
                    await self._control.act()
                except (ControlFailed, ShoalError) as error:
                    self.problems.append(f"a control call failed: {error}")
            await self._call(callers, number)

    async def _call(self, callers: Callers, number: int) -> None:
        random, names = Random(f"{self._seed} call {number}"), self._control.names
        is_repeated = random.random() < REPEATED_SHARE
        label = f"repeated {random.randrange(self._repeated_requests)}" if is_repeated else f"new {number}"
        request = draw_request(f"{self._seed} {label}")
        streamed = request.method == "generate" and random.random() < 0.5
        # Interruptions follow the time that answers take, so they come in time on a machine of any speed.
        interrupt_after = random.uniform(0.01, 1.5) * self._usual_seconds
        version, began = names.version(request.model), time.monotonic()
        outcome = await callers.send(request, f"soak-{number}", streamed, interrupt_after)
        if request.ending == "answered":
            self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 100
        held_still, meaning = names.held_still(request.model, version), names.meaning(request.model)

        self.outcomes[outcome.name] += 1
        expected = _expected_outcomes(request)
        if request.model == GUEST and not held_still:
            expected.add("not found")
        elif meaning is None:
            expected = expected - {"answered"} | {"not found"}
        if outcome.name not in expected:
            self.problems.append(f"soak-{number} was {outcome.name} ({outcome.detail}): {request}")
        elif outcome.name == "answered" or request.ending == "refused":
            self.features.update([*request.features, "streamed" if streamed else "unary"])
        if is_repeated and held_still and outcome.name == "answered":
            self._compare((label, meaning), request, outcome)

    def _compare(self, key: tuple[str, str | None], request: Request, outcome: Outcome) -> None:
        self.compared += key in self._first_answers
        if (first := self._first_answers.setdefault(key, outcome.detail)) != outcome.detail:
            self.problems.append(f"an answer changed from {first} to {outcome.detail}: {request}")


def _expected_outcomes(request: Request) -> set[str]:
    """A request may be answered before its caller interrupts it."""
    if request.ending != "refused":
        return {request.ending, "answered"}
    return {"not found" if "mistake: unknown model" in request.features else "refused"}
