import random
from collections import Counter
from itertools import takewhile

import pytest

from shoal.worker.engine.pages import PagePool


@pytest.mark.parametrize("seed", range(30))
def test_a_held_page_is_never_given_away_and_a_found_page_has_its_content(seed):
    chance, pool = random.Random(seed), PagePool(12)
    holdings, content = [], {}
    for _ in range(400):
        action = chance.random()
        if action < 0.5:
            stem = chance.randrange(4)
            names = [bytes([stem, number]) for number in range(chance.randint(1, 5))]
            pages = list(takewhile(lambda page: page is not None, map(pool.find, names)))
            assert [content[page] for page in pages] == names[: len(pages)]
            if len(names) - pool.count_held(pages) > pool.available:
                continue
            pool.hold(pages)
            for name in names[len(pages) :]:
                page = pool.take()
                assert page not in pages
                assert all(page not in others for others in holdings)
                content[page] = name
                pages.append(page)
                pool.share(page, name)
            holdings.append(pages)
        elif action < 0.97 and holdings:
            pool.release(holdings.pop(chance.randrange(len(holdings))))
        else:
            pool.forget()
            assert pool.cached == 0
            assert all(pool.find(name) is None for name in content.values())
        assert pool.available == 12 - len(Counter(page for pages in holdings for page in pages))


def test_low_pages_are_used_first():
    pool = PagePool(8)
    pages = [pool.take() for _ in range(4)]
    pool.release(pages[1:3])
    assert pages + [pool.take() for _ in range(3)] == [0, 1, 2, 3, 1, 2, 4]
