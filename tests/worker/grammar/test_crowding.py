from shoal.worker.grammar.crowding import GRACE_SECONDS, Room, Waiter, turned_away

WHOLE = Room(sequences=8, tokens=1000)


def waiters(count, waited=GRACE_SECONDS, tokens=10):
    return [Waiter((0, key), key, Room(1, tokens), waited, resumed=False) for key in range(count)]


def test_slow_grammars_may_fill_a_worker_for_a_short_while():
    assert turned_away(waiters(8, waited=GRACE_SECONDS / 2), WHOLE) == []


def test_then_the_last_to_come_give_up_some_sequences_and_some_cache():
    assert turned_away(waiters(8), WHOLE) == [6, 7]
    assert turned_away(waiters(3, tokens=330), WHOLE) == [2]
    assert turned_away(waiters(1), Room(sequences=1, tokens=1000)) == []


def test_a_higher_priority_and_a_moved_request_keep_their_places():
    *early, urgent, moved = waiters(8)
    assert turned_away([*early, urgent._replace(rank=(-1, 6)), moved._replace(resumed=True)], WHOLE) == [4, 5]
    assert turned_away([each._replace(resumed=True) for each in waiters(8)], WHOLE) == []
