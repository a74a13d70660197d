import asyncio
import shutil
import threading

import pytest

from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.peft.adapter import WEIGHTS_FILE, RankLimits, read_lora
from shoal.common.errors import SetupError
from shoal.models.adaptable import AdaptableLayers
from shoal.v1.cluster_pb2 import Adapter
from shoal.worker.adapters import copies as copies_module
from shoal.worker.adapters.copies import AdapterCopies
from tests.adapters import make_adapter
from tests.harness import until


class Worker(AdapterCopies):
    """Lists the folders that it reads. `after_read` runs on the reader's thread."""

    def __init__(self, base):
        layers, self.opened, self.after_read = AdaptableLayers(read_spec(base)), [], lambda _: None

        def open_adapter(folder):
            self.opened.append(folder)
            adapter = read_lora(folder, layers, RankLimits(64, 64))
            self.after_read(folder)
            return adapter

        super().__init__(open_adapter)

    async def settle(self, *adapters):
        """The first call must have something to fetch."""
        await self.desire(adapters)
        await until(lambda: not self._fetches and self._cleanup.done())
        return self.problems()

    def kill(self):
        """The system releases a dead process's locks."""
        self._folder._own[1].release()


@pytest.fixture
def write(base, tmp_path):
    """Writes an adapter, and gives it as the desired state would."""

    def write(name, seed):
        folder = make_adapter(tmp_path / name, base, seed)
        return Adapter(
            source=str(folder),
            fingerprint=read_lora(folder, AdaptableLayers(read_spec(base)), RankLimits(64, 64)).fingerprint,
        )

    return write


def on_disk(root):
    return sorted(each.name.partition("-")[0] for each in root.glob("*/*"))


async def test_both_contents_of_an_overwritten_folder_can_be_read_after_it_is_gone(base, write):
    worker, old = Worker(base), write("a", 0)
    assert await worker.check(old.source) == old
    new = write("a", 1)
    assert await worker.check(new.source) == new
    shutil.rmtree(new.source)
    await worker.desire([old, new])
    assert worker.problems() == {}
    for each in (old, new):
        assert (await worker.read(each.fingerprint)).fingerprint == each.fingerprint


async def test_a_desired_state_reads_only_the_adapters_that_have_no_copy(base, write):
    worker, adapters = Worker(base), [write(str(seed), seed) for seed in range(6)]
    for count in (5, 5, 6):
        assert await worker.settle(*adapters[:count]) == {}
    assert len(worker.opened) == worker.count == 6


async def test_a_changed_or_missing_source_is_a_problem_until_it_is_put_right(base, write):
    worker, good, changed, missing = Worker(base), write("a", 0), write("b", 1), write("c", 2)
    write("b", 3)
    shutil.rmtree(missing.source)
    problems = await worker.settle(good, changed, missing)
    assert problems.keys() == {changed.fingerprint, missing.fingerprint}
    assert "has changed since it was loaded" in problems[changed.fingerprint]
    assert missing.source in problems[missing.fingerprint]
    assert not worker.pending()
    with pytest.raises(SetupError, match="has changed since it was loaded"):
        await worker.read(changed.fingerprint)
    assert await worker.settle(good, write("b", 1), write("c", 2)) == {}


async def test_stalled_sources_hold_up_neither_the_desired_state_nor_another_adapter(
    base, write, monkeypatch
):
    monkeypatch.setattr(copies_module, "_FIRST_FETCH_SECONDS", 0.01)
    monkeypatch.setattr(copies_module, "_STALLED_FETCH_SECONDS", 0.01)
    worker, mount = Worker(base), threading.Event()
    stalled, good = [write(f"stalled{seed}", seed) for seed in range(3)], write("good", 9)
    worker.after_read = lambda folder: "stalled" not in folder.name or mount.wait()
    for _ in range(3):
        await worker.desire([*stalled, good])
        await until(lambda: worker.count == 1 and len(worker.opened) == 4)
    assert worker.pending() == worker.problems().keys() == {each.fingerprint for each in stalled}
    mount.set()
    await until(lambda: not worker.problems())
    assert len(worker.opened) == 4


async def test_an_adapter_that_is_saved_while_it_is_read_is_refused(base, write, root):
    worker, adapter = Worker(base), write("a", 0)
    worker.after_read = lambda folder: make_adapter(folder, base, 1, rank=2)
    with pytest.raises(SetupError, match="changed while it was being read"):
        await worker.check(adapter.source)
    assert on_disk(root) == []


@pytest.mark.parametrize("harm", ["emptied", "swapped"])
async def test_a_copy_that_has_come_to_harm_is_made_again(base, write, root, harm):
    worker, adapter, other = Worker(base), write("a", 0), write("b", 1)
    await worker.settle(adapter)
    if harm == "emptied":
        shutil.rmtree(root)
    else:
        shutil.copy(f"{other.source}/{WEIGHTS_FILE}", next(root.glob("*/*")))
    assert (await worker.read(adapter.fingerprint)).fingerprint == adapter.fingerprint
    await until(lambda: on_disk(root) == [adapter.fingerprint])
    await Worker(base).settle(other)  # It finds nothing that looks abandoned.
    assert on_disk(root) == sorted([adapter.fingerprint, other.fingerprint])


async def test_a_copy_goes_once_it_is_neither_desired_nor_in_use_nor_newly_checked(
    base, write, root, monkeypatch
):
    worker, removed = Worker(base), []
    worker.on_removal = removed.append
    kept, used, unused, checked, forgotten = (write(str(seed), seed) for seed in range(5))
    await worker.check(unused.source)
    await worker.settle(kept, used, unused)
    await worker.check(checked.source)
    monkeypatch.setattr(copies_module, "CHECKED_SECONDS", 0)
    await worker.check(forgotten.source)
    await worker.settle(kept)
    worker.remove_unused(lambda fingerprint: fingerprint == used.fingerprint)
    assert sorted(removed) == sorted([unused.fingerprint, forgotten.fingerprint])
    await until(lambda: on_disk(root) == sorted(each.fingerprint for each in (kept, used, checked)))
    await worker.close()
    assert list(root.iterdir()) == []


async def test_a_killed_workers_successor_takes_what_it_needs_and_removes_the_rest(base, write, root):
    killed, alive, successor = Worker(base), Worker(base), Worker(base)
    needed, needless, living = write("a", 0), write("b", 1), write("c", 2)
    await killed.settle(needed, needless)
    await alive.settle(living)
    killed.kill()
    write("a", 3)
    assert await successor.settle(needed) == {}
    await until(lambda: on_disk(root) == sorted([needed.fingerprint, living.fingerprint]))
    await until(lambda: len(list(root.glob("*.lock"))) == 2)


async def test_without_a_cache_folder_copies_are_temporary_and_without_either_the_way_out_is_named(
    base, write, tmp_path
):
    adapter = write("a", 0)
    for name in ("cache", "temporary"):
        (tmp_path / name).write_text("Nothing can be made under a file, even by root.")
    with pytest.raises(SetupError, match=r"cannot write in .*cache.* or .*temporary.*set XDG_CACHE_HOME"):
        await Worker(base).check(adapter.source)
    (tmp_path / "temporary").unlink()
    await Worker(base).check(adapter.source)
    assert on_disk(next((tmp_path / "temporary").iterdir())) == [adapter.fingerprint]


async def test_checks_that_hang_are_bounded(base, write):
    worker, adapter, mount = Worker(base), write("a", 0), threading.Event()
    worker.after_read = lambda _: mount.wait()
    for _ in range(8):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(worker.check(adapter.source), 0.01)
    with pytest.raises(SetupError, match="8 earlier reads of adapters have not ended"):
        await worker.check(adapter.source)
    mount.set()
    await until(lambda: not worker._checks)
    assert await worker.check(adapter.source) == adapter
