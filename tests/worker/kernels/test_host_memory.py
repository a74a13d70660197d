import pytest

from shoal.worker.host.free_memory import free_host_memory

V2 = {"memory.max": "1000\n", "memory.current": "700\n", "memory.stat": "anon 5\ninactive_file 50\n"}
V1 = {
    "memory/memory.limit_in_bytes": "1000\n",
    "memory/memory.usage_in_bytes": "700\n",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 20\ntotal_active_file 30\n",
}


def write(folder, files):
    (folder / "memory").mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("files", [V2, V1])
def test_a_containers_limit_counts_and_its_file_cache_does_not(tmp_path, files):
    assert free_host_memory(write(tmp_path, files)) == 350


@pytest.mark.parametrize("files", [{}, V2 | {"memory.max": "max\n"}, V2 | {"memory.max": str(2**62)}])
def test_without_a_real_limit_the_machines_memory_counts(tmp_path, files):
    assert 10**6 < free_host_memory(write(tmp_path, files)) < 2**50
