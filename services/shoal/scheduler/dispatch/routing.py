"""Which worker a request goes to: the one that has most of its prompt cached, unless that one is busier."""

import time
from bisect import bisect_left
from collections.abc import Iterable

from shoal.scheduler.dispatch.member import Member
from shoal.scheduler.dispatch.ticket import Ticket

# A worker's cost is in prompts: having none of this one cached costs 1. Against that are weighed
# its lack of room now, and its share of recent requests. Without the latter, a quiet cluster would
# send everything to whichever worker first saw the common system prompt, and use only its cache.
LOAD_WEIGHT = 0.5
LOAD_SLACK = 4  # sequences: so few cost a step next to nothing
HISTORY_WEIGHT = 0.25
HISTORY_PER_WORKER = 25  # requests


def takers(ticket: Ticket, members: Iterable[Member]) -> list[Member]:
    """Those that it may go to now, whatever their weights. If there are none, it waits."""
    able = [member for member in members if member.serving and member.capacity >= ticket.length]
    with_room = [member for member in able if member.lane.has_room(ticket) and is_open(member, ticket)]
    return with_room or [
        member for member in able if _would_preempt(member, ticket) and is_open(member, ticket)
    ]


def holders(ticket: Ticket, members: Iterable[Member]) -> list[Member]:
    """Those that have the weights which made its last token, even if they take no new request."""
    return [
        member
        for member in members
        if member.weights.fingerprint == ticket.weights
        and (member.settled or (member.held and member.held.fingerprint == ticket.weights))
        and member.present
        and member.capacity >= ticket.length
    ]


def takers_among_holders(ticket: Ticket, members: list[Member]) -> list[Member]:
    """It waits its turn at one of these, since in the queue it would hold up those that can go anywhere."""
    open_now = [member for member in members if member.settled and is_open(member, ticket)]
    return [member for member in open_now if not member.updating] or open_now


def choose(ticket: Ticket, members: list[Member]) -> Member:
    """One of its takers. The choice counts towards their history."""
    if len(members) == 1:
        best = members[0]
    else:
        per_sequence = LOAD_WEIGHT / (
            sum(len(each.lane.tickets) for each in members) / len(members) + LOAD_SLACK
        )
        per_request = HISTORY_WEIGHT / (sum(each.history for each in members) / len(members) + 1)

        def cost(member: Member) -> float:
            cached = cached_share(ticket, member.lane.cached_pages)
            return member.history * per_request - member.lane.free_sequences * per_sequence - cached

        best = min(members, key=cost)
    fade = 1 - 1 / (HISTORY_PER_WORKER * len(members))
    for member in members:
        member.history *= fade
    best.history += 1
    return best


def emptiest(ticket: Ticket, members: Iterable[Member]) -> Member | None:
    """Where room for it is soonest made."""
    able = [member for member in members if member.serving and member.capacity >= ticket.length]
    free = [member for member in able if not any(each.alone for each in member.lane.tickets.values())]
    return min(free, key=lambda member: len(member.lane.tickets), default=None)


def cached_share(ticket: Ticket, cached: set[int]) -> float:
    """Prefixes are evicted from their ends, so the pages that a worker has are the first ones."""
    pages = ticket.pages
    if not pages or pages[0] not in cached:
        return 0.0
    return bisect_left(pages, True, key=lambda page: page not in cached) / len(pages)


def is_open(member: Member, ticket: Ticket) -> bool:
    """Whether the worker may be sent it now, room aside. A request that runs alone has no company."""
    held = next(iter(member.lane.tickets.values()), None)
    return held is None or not (ticket.alone or held.alone or member.lane.batcher.full)


def _would_preempt(member: Member, ticket: Ticket) -> bool:
    counts = member.lane.sequences_by_priority
    ahead = sum(count for priority, count in counts.items() if priority >= ticket.priority)
    if ahead >= min(member.max_running, counts.total()):
        return False
    # One that has aged to this priority is not put aside again.
    now = time.monotonic()
    return not any(
        each.priority < ticket.priority <= each.standing(now) for each in member.lane.tickets.values()
    )
