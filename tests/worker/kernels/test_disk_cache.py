"""Kernel caches that are damaged, or cannot be written."""

import logging
import resource
import shutil
from contextlib import contextmanager

import pytest
from numba import types

from shoal.common.errors import SetupError
from shoal.worker.kernels.cpu.native.jit import entry_point
from shoal.worker.runner.backends import TRITON_CACHE_MANAGER

DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed inside": lambda data: data[:100] + bytes(len(data[100:-20])) + data[100:][-20:],
}


@contextmanager
def no_room():
    """Files can be made but not filled, as on a full disk. Python ignores the signal that comes with it."""
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def double(number):
    return 2 * number


def start():
    """Whether a worker's start found its kernel in the cache."""
    kernel = entry_point(double, types.int64(types.int64))
    assert kernel(21) == 42
    return bool(kernel.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc", "*.nb[ic]", "*.*"])
def test_a_damaged_cache_is_filled_again(folder, pattern, damage):
    assert (start(), start()) == (False, True)
    for file in folder.rglob(pattern):
        file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert (start(), start()) == (False, True)


def test_on_a_full_disk_kernels_run_uncached_and_a_filled_cache_still_serves(folder, caplog):
    with no_room():
        assert (start(), start()) == (False, False)
    assert [each.levelno for each in caplog.records if "not cached" in each.message] == [logging.WARNING] * 2
    assert not start()
    with no_room():
        assert start()


def test_kernels_are_never_cached_outside_their_versions_folder(folder):
    start()
    [version] = folder.iterdir()
    shutil.rmtree(version)
    version.touch()
    assert (start(), start()) == (False, False)


def test_kernels_run_where_the_cache_folder_cannot_be_made(folder, monkeypatch):
    (blocked := folder / "a file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(blocked))
    assert (start(), start()) == (False, False)


@pytest.fixture
def triton_cache(tmp_path, monkeypatch):
    """Makes the manager of one kernel's files, as Triton's compiler does."""
    cache = pytest.importorskip("triton.runtime.cache")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TRITON_CACHE_MANAGER", TRITON_CACHE_MANAGER)
    return lambda: cache.get_cache_manager("ab" * 32)


def store_kernel(manager):
    group = {name: manager.put(b"code" * 100, name) for name in ("k.json", "k.cubin")}
    manager.put_group("k.json", group)
    return group


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["k.json", "k.cubin", "__grp__k.json"])
def test_triton_is_offered_no_kernel_with_a_damaged_file(triton_cache, tmp_path, name, damage):
    group = store_kernel(triton_cache())
    assert triton_cache().get_group("k.json") == group
    [file] = tmp_path.rglob(name)
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert (triton_cache().get_group("k.json"), triton_cache().get_file(name)) == (None, None)
    assert store_kernel(triton_cache()) == triton_cache().get_group("k.json")


def test_triton_gets_its_files_without_a_cache_or_is_told_what_to_set(triton_cache, tmp_path):
    (tmp_path / "triton").touch()
    manager = triton_cache()
    assert store_kernel(manager) == manager.get_group("k.json")
    with pytest.raises(SetupError, match="set TRITON_CACHE_DIR"), no_room():
        store_kernel(triton_cache())
