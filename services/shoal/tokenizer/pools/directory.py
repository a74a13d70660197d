"""Keeps a `LocalPool` for each pool of the catalog, and binds each request to one of them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from shoal.common.errors import Code, RequestError
from shoal.common.settings import TokenizerSettings
from shoal.process.lifecycle import in_own_thread
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.cost.budget import ACCEPTED_BYTES, Budget
from shoal.tokenizer.pools.names import ANY_KIND, Kind, ModelNames, pin_is_gone
from shoal.tokenizer.pools.pool import LocalPool
from shoal.tokenizer.pools.scheduler_stream import SchedulerStream
from shoal.tokenizer.pools.served_model import ServedModel, TokenizerFiles, read_tokenizer_files
from shoal.tokenizer.requests.model_choice import ModelChoice
from shoal.v1.cluster_pb2 import Catalog, CatalogPool, CatalogReport, ListedModel, ServedName
from shoal.v1.inference_pb2 import GetModelResponse


class BoundModel(NamedTuple):
    """A request's model. Its pool stays open for as long as the request is bound to it."""

    choice: ModelChoice
    served: ServedModel


class PoolDirectory:
    """Until the scheduler's first catalog arrives, one made from the flags is used.

    `start_task` runs a task whose failure is fatal, and `on_death` is called when a batcher has died.
    """

    def __init__(
        self,
        settings: TokenizerSettings,
        start_task: Callable[[Awaitable[object]], object],
        on_death: Callable[[], object],
    ) -> None:
        self.background = Background()
        self.accepted = Budget("accepted requests and their replies", ACCEPTED_BYTES)
        self.connected = asyncio.Event()  # set while a scheduler's catalog is being followed
        self.health_changed = asyncio.Event()
        self.report_changed = asyncio.Event()
        self.on_open: Callable[[str, ServedModel], None] = lambda pool, model: None
        self._settings, self._start_task, self._on_death = settings, start_task, on_death
        self._listed = {each.model: each for each in settings.each_model()}
        self._listed_files: dict[str, TokenizerFiles] = {}
        self._flags_catalog = self._catalog = Catalog(
            pools=[CatalogPool(name=name) for name in self._listed],
            names=[
                ServedName(name=each.served_model_name or each.model, pool=each.model)
                for each in self._listed.values()
            ],
        )
        self._pools: dict[str, LocalPool] = {}
        self._kinds: dict[str, Kind] = {}
        self._names = ModelNames(Catalog(), self._kinds)

    async def read_listed(self) -> None:
        """Reads the files of each --model, and begins to serve. Raises SetupError, as for any bad flag."""
        self._listed_files = {
            name: await in_own_thread(partial(read_tokenizer_files, settings))
            for name, settings in self._listed.items()
        }
        self._apply_catalog()

    def follow(self, catalog: Catalog) -> None:
        """Every request that arrives after this call goes by `catalog`."""
        assumed = self._flags_catalog.names[:]
        if self._catalog is self._flags_catalog and catalog.names[: len(assumed)] != assumed:
            self._refuse_assumed_requests()
        self._catalog = catalog
        if self._listed_files:
            self._apply_catalog()
        self.report_changed.set()

    def report(self) -> CatalogReport:
        listed = [ListedModel(pool=each.pool, served_name=each.name) for each in self._flags_catalog.names]
        return CatalogReport(
            listed=listed,
            serial=self._catalog.serial if self.connected.is_set() else 0,  # A new scheduler starts at 1.
            open_pools=list(self.models),
            problems={name: pool.problem for name, pool in self._pools.items() if pool.problem},
        )

    @property
    def models(self) -> dict[str, ServedModel]:
        """The models whose files have been read, by pool."""
        return {name: pool.model for name, pool in self._pools.items() if pool.model}

    def served_names(self) -> dict[str, ServedModel]:
        """The models whose files have been read, by served name."""
        models = self.models
        return {each.name: models[each.pool] for each in self._catalog.names if each.pool in models}

    @asynccontextmanager
    async def bind(self, name: str, kind: Kind, size: int, pin: str = "") -> AsyncIterator[BoundModel]:
        """Finds the model of a request of `size` bytes. A `pin` takes the place of the name."""
        names = self._names
        choice = names.find_pinned(self._read_pin(pin), name) if pin else names.find(name, kind)
        pool = self._pools[choice.pool]
        with pool.in_use():
            served = await pool.opened(size)
            vocabulary = served.vocabulary.card.vocabulary
            if pin and choice.vocabulary != vocabulary:
                raise pin_is_gone()
            if kind not in (ANY_KIND, served.kind):  # Before its files were read, it might have been any.
                raise names.wrong_kind(choice, served.kind, kind)
            yield BoundModel(choice._replace(vocabulary=vocabulary), served)

    def describe(self, choice: ModelChoice) -> GetModelResponse:
        """A model whose files have not been read has only what the catalog says of it."""
        pool = self._pools.get(choice.pool)
        description = pool.model.describe() if pool and pool.model else GetModelResponse()
        description.name, description.pool = choice.name, choice.pool
        description.adapter_fingerprint = choice.adapter_fingerprint
        description.kind = self._kinds.get(choice.pool, description.kind)
        return description

    def describe_all(self) -> list[GetModelResponse]:
        return [self.describe(each) for each in self._names.choices]

    def _read_pin(self, pin: str) -> ModelChoice:
        """The tokenizers of a cluster with one model may each have their own name for its pool."""
        pinned = ModelChoice.from_pin(pin)
        if len(self._pools) == 1 and self._pools.keys() == self._listed.keys():
            return pinned._replace(pool=next(iter(self._pools)))
        return pinned

    def _apply_catalog(self) -> None:
        earlier, self._pools = self._pools, {}
        self._kinds.clear()
        for entry in self._catalog.pools:
            flag = entry.listed_as or entry.name
            settings = self._listed.get(flag) or self._settings_for(entry)
            if entry.name in earlier and earlier[entry.name].settings == settings:
                self._pools[entry.name] = earlier.pop(entry.name)
            else:
                self._pools[entry.name] = self._open(entry.name, settings, self._listed_files.get(flag))
            self._kinds[entry.name] = entry.kind
        for pool in earlier.values():
            pool.close_when_idle()
        self._names = ModelNames(self._catalog, self._kinds)
        self.accepted.is_shared = len(self._pools) > 1
        self._note_change()

    def _settings_for(self, entry: CatalogPool) -> TokenizerSettings:
        source = entry.source
        return replace(
            self._settings.without_model_flags(),
            model=source.model or entry.name,
            served_model_name=None,
            block_size=source.block_size if source.HasField("block_size") else None,
            mask_token_id=source.mask_token_id if source.HasField("mask_token_id") else None,
        )

    def _open(self, name: str, settings: TokenizerSettings, files: TokenizerFiles | None) -> LocalPool:
        def serve(files: TokenizerFiles) -> ServedModel:
            vocabulary = files.vocabulary.card.vocabulary
            scheduler = SchedulerStream(
                settings, name, vocabulary, files.source, self.connected, self.health_changed
            )
            model = ServedModel(files, scheduler, self.background, self._on_death)
            self.on_open(name, model)
            return model

        pool = LocalPool(name, settings, files, serve, self._note_change)
        self._start_task(pool.run())
        return pool

    def _note_change(self) -> None:
        self._kinds |= {name: model.kind for name, model in self.models.items()}
        self.health_changed.set()
        self.report_changed.set()

    def _refuse_assumed_requests(self) -> None:
        """Requests were bound by the flags, which turn out to be stale. None has been sent yet."""
        message = "the cluster's names have changed since this tokenizer's flags were written; try again"
        error = RequestError(Code.UNAVAILABLE, message, reason="NO_SCHEDULER")
        for model in self.models.values():
            model.scheduler.refuse_all(error)
        while self._pools:
            self._pools.popitem()[1].close_when_idle()
