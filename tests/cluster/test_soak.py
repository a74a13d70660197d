"""The soak's own checks can fail, and a short soak passes them. Flat memory takes a long one."""

from contextlib import closing

import pytest

from benchmarks.soak.cluster import load_customers, start_cluster, write_generator
from benchmarks.soak.control import GRAMMARS_TO_FILL_A_CACHE, Control
from benchmarks.soak.emptiness import leftovers, scrape
from benchmarks.soak.resources import Held, growth
from benchmarks.soak.traffic import Traffic
from shoal.client import AsyncAdmin
from tests.adapter_copies import keep_copies_in
from tests.harness import wait_until


@pytest.mark.parametrize(
    ("megabytes", "is_flat"),
    [
        ([50, 80, 100, 100, 100, 100, 100, 100, 100, 100], True),
        ([100, 103, 100, 103, 100, 103, 100, 103, 100, 103], True),
        ([100, 102, 104, 106, 108, 110, 112, 114, 116, 118], False),
        ([100, 100, 100, 100, 100, 100, 100, 100, 100, 140], False),
    ],
)
def test_only_growth_after_the_warm_up_counts(megabytes, is_flat):
    found = growth([{"tokenizer": Held(each, 0, 30, 17)} for each in megabytes])
    assert [each.partition(" by ")[0] for each in found] == ([] if is_flat else ["tokenizer: megabytes rose"])


@pytest.mark.slow
async def test_a_short_soak_passes_but_not_with_other_weights_or_an_open_request(tmp_path, monkeypatch):
    keep_copies_in(tmp_path / "cache", monkeypatch)
    with closing(start_cluster(tmp_path)) as cluster:
        load_customers(cluster.wait_ready())
        async with AsyncAdmin(cluster.admin_address) as admin:
            control = Control(admin, tmp_path)
            await control.prepare()
            caches = [each.value for _, each in scrape(cluster) if each.name == "shoal_grammar_processes"]
            assert 0 < max(caches) < GRAMMARS_TO_FILL_A_CACHE
            traffic = Traffic(cluster, control, seed=0, requests=500)
            await traffic.send(range(500), concurrency=32)
            assert (traffic.problems, leftovers(cluster, patience=60)) == ([], [])
            assert traffic.compared > 20

            other = write_generator(tmp_path / "other", "llama")  # Its second layer is not weakened.
            assert (await admin.update_weights(other, model="chat")).success
            await traffic.send(range(100), concurrency=32)
            assert any("an answer changed" in each for each in traffic.problems)

            await admin.pause()
            cluster.client.submit("a", request_id="forgotten")
            wait_until(lambda: cluster.status().queued_requests)
            left = "\n".join(leftovers(cluster, patience=0))
            assert "the request forgotten is queued" in left
            assert "scheduler has shoal_requests_waiting" in left
