"""Windowed cache groups under the planner. test_engine.py has them in its random runs too."""

from shoal.worker.engine.kv_cache import CacheGroup, KvCache
from tests.worker.engine.fake_runner import PAGE, Bench, expected
from tests.worker.engine.test_engine import prompt_of

WINDOW = 3 * PAGE


def test_a_sequence_holds_only_its_window_and_its_chunk_in_a_windowed_group():
    bench, held = Bench(pages=100, max_step_tokens=2 * PAGE, windows=[(WINDOW, 100)]), []
    key = bench.add(prompt_of(200), 100)
    while bench.turn():
        held += [[len(table.held) for table in each.tables] for each in bench.planner.running]
    assert bench.tokens(key) == expected(prompt_of(200), 100)
    assert max(windowed for _, windowed in held) == 3 + 2
    assert max(windowed for _, windowed in held[-90:]) == 3 + 1
    assert held[-1][0] == 300 // PAGE


def test_a_page_is_sent_to_the_back_end_once_however_long_the_context():
    bench, changes = Bench(pages=300, max_step_tokens=512, windows=[(WINDOW, 300)]), []
    forward = bench.runner.forward
    bench.runner.forward = lambda step: changes.append(step.page_tables.changes) or forward(step)
    for seed in range(3):
        bench.add(prompt_of(100 * PAGE, seed), 2 * PAGE + 1)
        bench.run()
    assert [len(each) for each in changes] == [200, 2, 0, 0, 0, 2, 0, 0, 0] * 3
    assert {number for each in changes for number in each[:, 1]} == {0}, "a table's number is used again"


def test_long_prompts_run_together_in_a_group_that_has_only_a_window_for_each():
    bench = Bench(pages=400, max_step_tokens=256, windows=[(WINDOW, 4 * 5)])
    keys, together = [bench.add(prompt_of(100, seed), 200) for seed in range(4)], 0
    while bench.turn():
        together = max(together, len(bench.planner.running))
    assert [bench.tokens(key) for key in keys] == [expected(prompt_of(100, seed), 200) for seed in range(4)]
    assert (together, bench.planner.preemptions) == (4, 0)


def test_a_hit_is_the_longest_prefix_that_every_group_can_go_on_from():
    bench, prompt = Bench(pages=100, max_step_tokens=PAGE, windows=[(WINDOW, 6)]), prompt_of(80)
    keys = []
    # The windowed group keeps only the last pages. They serve a longer prompt, and no shorter one.
    for tokens in (prompt, [*prompt, 1, 2], [*prompt[:40], 1]):
        keys.append(bench.add(tokens, 1))
        bench.run()
    assert [bench.cached(key) for key in keys] == [0, 80, 0]


def test_a_hit_steps_back_until_all_groups_agree():
    cache = KvCache([CacheGroup(PAGE, 1000, window, 20) for window in (1000, 2 * PAGE + 1, PAGE + 1)])
    hashes = [bytes([number]) for number in range(10)]
    for pool, known in zip(cache.pools, (range(9), (1, 2, 5, 6, 8, 9), (2, 7, 8, 9)), strict=True):
        for number in known:
            pool.share(pool.take(), hashes[number])
    assert cache.longest_hit(hashes) == 3


def test_the_load_is_that_of_the_fullest_group():
    bench = Bench(pages=100, windows=[(WINDOW, 8)])
    bench.add(prompt_of(WINDOW + 1), 5)
    bench.turn()
    assert (bench.cache.capacity_tokens, bench.load.used_tokens) == (400, 200)
    assert bench.load.free_tokens == (8 - 4 - 1) * PAGE


def test_free_windows_are_offered_as_sequences_of_any_length():
    cache = KvCache([CacheGroup(PAGE, 1000, WINDOW, 13)])  # A sequence needs up to 4 pages.
    assert cache.room(64, 0, []) == (3, 3000)
    assert cache.room(2, 0, []) == (2, 3000)
    assert cache.room(64, 0, [900, PAGE]) == (2, 2000)
    assert cache.room(64, 2, [900, 900]) == (64, 3 * PAGE)
    assert cache.room(64, 2, [900] * 3) == (64, -PAGE)


def test_a_windowed_cache_that_is_full_of_prefixes_reports_so():
    cache = KvCache([CacheGroup(PAGE, 1000, WINDOW, 8)])
    pages = [cache.pools[0].take() for _ in range(8)]
    for page in pages:
        cache.pools[0].share(page, bytes([page]))
    cache.pools[0].release(pages)
    assert cache.cached_tokens == cache.capacity_tokens
    assert cache.forget() == 8 * PAGE
