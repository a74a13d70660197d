"""Which model a request is bound to as the catalog changes, with no scheduler behind the pools."""

import asyncio
import shutil
import threading

import pytest

from shoal.common.errors import Code, RequestError
from shoal.common.settings import TokenizerSettings
from shoal.tokenizer.pools import pool, served_model
from shoal.tokenizer.pools.directory import PoolDirectory
from shoal.tokenizer.pools.names import ANY_KIND
from shoal.v1.cluster_pb2 import Catalog
from shoal.v1.inference_pb2 import MODEL_KIND_EMBEDDER as EMBEDDER
from shoal.v1.inference_pb2 import MODEL_KIND_GENERATOR as GENERATOR
from shoal.v1.inference_pb2 import MODEL_KIND_RERANKER as RERANKER
from tests.embedders import make_embedder, make_reranker
from tests.harness import PATIENCE, free_address, until


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    made = (
        make_reranker(folder / "r"),
        make_embedder(folder / "e"),
        make_embedder(folder / "x", "xlm-roberta"),
    )
    return [str(each) for each in made]


@pytest.fixture
async def open_directory():
    tasks = []

    async def start(**listed):
        flags = {"model": "\n".join(listed.values()), "served_model_name": "\n".join(listed)}
        directory = PoolDirectory(
            TokenizerSettings(**flags, scheduler=free_address()),
            lambda work: tasks.append(asyncio.ensure_future(work)),
            on_death=lambda: None,
        )
        await directory.read_listed()
        directory.running_pools = lambda: sum(not each.done() for each in tasks)
        return directory

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert all(each.cancelled() or not each.exception() for each in tasks)


def catalog(*pools, **names):
    pools = [{"name": each} if isinstance(each, str) else each for each in pools]
    return Catalog(serial=1, pools=pools, names=[{"name": name, "pool": to} for name, to in names.items()])


def unlisted(name, folder, **fields):
    return {"name": name, "source": {"model": str(folder)}, **fields}


async def choice(directory, name="", kind=ANY_KIND, pin=""):
    async with directory.bind(name, kind, 0, pin) as model:
        return model.choice


async def refusal(*arguments, **options):
    with pytest.raises(RequestError) as raised:
        await choice(*arguments, **options)
    return raised.value


async def test_without_a_name_a_call_goes_to_the_first_model_of_its_kind(open_directory, models):
    directory = await open_directory(rank=models[0], small=models[1], large=models[2])
    chosen = [(await choice(directory, kind=kind)).name for kind in (ANY_KIND, RERANKER, EMBEDDER)]
    assert chosen == ["rank", "rank", "small"]
    error = await refusal(directory, kind=GENERATOR)
    assert str(error) == "this call needs a generator of text, and none is among 'rank', 'small', 'large'"


async def test_a_wrong_name_or_kind_is_answered_with_the_right_names(open_directory, models):
    directory = await open_directory(rank=models[0], small=models[1], large=models[2])
    error = await refusal(directory, "rank", EMBEDDER)
    assert (error.code, error.reason) == (Code.INVALID_ARGUMENT, "WRONG_MODEL_KIND")
    assert str(error) == "model 'rank' is a reranker, and this call needs an embedder; 'small', 'large' are"
    adapters = [{"name": f"a{n:03}", "fingerprint": str(n)} for n in range(200)]
    directory.follow(catalog({"name": models[0], "adapters": adapters}, rank=models[0]))
    error = await refusal(directory, "other")
    assert error.code == Code.NOT_FOUND
    assert str(error).endswith("'a007', 'a008' and 191 more are")


async def test_a_request_keeps_its_pool_open_after_the_catalog_has_dropped_it(open_directory, models):
    directory = await open_directory(embed=models[1])
    directory.follow(catalog(models[1], embed=models[1]))
    async with directory.bind("embed", EMBEDDER, 0) as earlier:
        directory.follow(catalog(unlisted("v2", models[2]), embed="v2"))
        later = await choice(directory, "embed", EMBEDDER)
        assert (later.pool, later.vocabulary != earlier.choice.vocabulary) == ("v2", True)
        assert (directory.running_pools(), directory.report().open_pools) == (2, ["v2"])
    await until(lambda: directory.running_pools() == 1)
    assert not any(batcher.alive for batcher in earlier.served.batchers)


async def test_a_pin_outlasts_a_move_and_a_new_adapter_until_they_are_gone(open_directory, models):
    def with_adapters(*pairs):
        return {"name": models[1], "adapters": [{"name": name, "fingerprint": it} for name, it in pairs]}

    directory, v2 = await open_directory(base=models[1]), unlisted("v2", models[2])
    directory.follow(catalog(with_adapters(("tuned", "1")), base=models[1]))
    base, tuned = await choice(directory, "base"), await choice(directory, "tuned")
    assert (tuned.served_name, tuned.adapter_name) == ("base", "tuned")

    directory.follow(catalog(with_adapters(("", "1"), ("tuned", "2")), v2, base="v2"))
    assert (await choice(directory, "tuned")).adapter_fingerprint == "2"
    assert (await choice(directory, "tuned", pin=tuned.pin)).pin == tuned.pin
    assert await choice(directory, "base", pin=base.pin) == base

    directory.follow(catalog(with_adapters(("tuned", "2")), v2, base="v2"))
    assert (await refusal(directory, pin=tuned.pin)).code == Code.NOT_FOUND
    directory.follow(catalog(v2, base="v2"))
    assert (await refusal(directory, pin=base.pin)).code == Code.NOT_FOUND
    assert (await refusal(directory, pin="nonsense")).code == Code.NOT_FOUND


async def test_replicas_that_spell_their_one_model_differently_take_each_others_pins(open_directory, models):
    first, second = await open_directory(a=models[1]), await open_directory(a=models[1] + "/")
    pin = (await choice(first)).pin
    assert (await choice(second, pin=pin)).pool == models[1] + "/"
    assert (await refusal(await open_directory(a=models[2]), pin=pin)).code == Code.NOT_FOUND


async def test_a_pool_keeps_its_name_and_pins_when_the_flags_follow_a_change_of_model(open_directory, models):
    earlier, later = await open_directory(embed=models[1]), await open_directory(embed=models[1] + "/")
    retired = (await choice(earlier)).pin
    earlier.follow(catalog(unlisted("v2", models[1]), embed="v2"))
    later.follow(catalog(unlisted("v2", "/only/on/workers", listed_as=models[1] + "/"), embed="v2"))
    pin = (await choice(earlier)).pin
    assert (await choice(later)).pin == (await choice(later, pin=pin)).pin == pin
    assert (await refusal(later, pin=retired)).code == Code.NOT_FOUND


async def test_files_that_cannot_be_read_harm_no_other_pool_and_are_tried_again(
    open_directory, models, tmp_path, monkeypatch
):
    monkeypatch.setattr(pool, "FIRST_RETRY_SECONDS", 0.01)
    directory, missing = await open_directory(rank=models[0]), tmp_path / "later"
    directory.follow(catalog(unlisted("new", missing, kind=EMBEDDER), models[0], new="new", rank=models[0]))
    error = await refusal(directory, "new")
    assert (error.code, error.reason) == (Code.UNAVAILABLE, "MODEL_NOT_READ")
    assert "is not a folder" in directory.report().problems["new"] in str(error)
    assert (await choice(directory, kind=RERANKER)).name == "rank"
    assert [(each.name, each.kind, each.vocab_size) for each in directory.describe_all()] == [
        ("new", EMBEDDER, 0),
        ("rank", RERANKER, 320),
    ]
    shutil.copytree(models[1], tmp_path / "copy").rename(missing)
    await until(lambda: "new" in directory.report().open_pools)
    assert not directory.report().problems


async def test_requests_wait_for_a_slow_read_within_a_bound_of_their_own(open_directory, models, monkeypatch):
    directory, go_on = await open_directory(rank=models[0]), threading.Event()

    def read_slowly(settings):
        go_on.wait(PATIENCE)
        return served_model.read_tokenizer_files(settings)

    monkeypatch.setattr(pool, "read_tokenizer_files", read_slowly)
    directory.follow(catalog(models[0], unlisted("new", models[1]), rank=models[0], new="new"))
    waiting = asyncio.create_task(choice(directory, kind=EMBEDDER))
    mistaken = asyncio.create_task(refusal(directory, "new", RERANKER))
    with pytest.raises(RequestError, match="wait for a model's files are in use"):
        async with directory.bind("new", EMBEDDER, 2**24):
            pass
    assert (await choice(directory, "rank")).name == "rank"
    go_on.set()
    assert ((await waiting).name, (await mistaken).reason) == ("new", "WRONG_MODEL_KIND")


async def test_a_pool_whose_source_changes_is_read_again(open_directory, models):
    directory, vocabularies = await open_directory(rank=models[0]), []
    for folder in models[1:]:
        directory.follow(catalog(unlisted("new", folder), new="new"))
        vocabularies.append((await choice(directory, "new")).vocabulary)
    assert len(set(vocabularies)) == 2


async def test_a_request_that_was_bound_by_stale_flags_never_reaches_the_old_pool(open_directory, models):
    directory = await open_directory(embed=models[1])
    async with directory.bind("embed", EMBEDDER, 0) as assumed:
        directory.follow(catalog(models[1], unlisted("v2", models[2]), embed="v2"))
        with pytest.raises(RequestError, match="names have changed"):
            assumed.served.scheduler.submit(None)
    assert (await choice(directory, "embed")).pool == "v2"
