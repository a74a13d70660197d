"""Which worker a request goes to."""

from collections.abc import Iterable

from shoal.scheduler.member import Member
from shoal.scheduler.ticket import Ticket


def choose(ticket: Ticket, members: Iterable[Member]) -> Member | None:
    """The one with the most room, or None if the request must wait."""
    able = [member for member in members if member.serving and member.capacity >= ticket.length]
    same_weights = [member for member in able if member.weights.version == ticket.job.weights_version]
    if same_weights and len(same_weights) < len(able):
        # It waits its turn there rather than here, where it would hold up those that can go anywhere.
        return max((member for member in same_weights if _is_open(member, ticket)), key=_room, default=None)
    able = [member for member in able if _is_open(member, ticket)]
    takers = [member for member in able if _has_room(member, ticket)]
    return max(
        takers or [member for member in able if _would_preempt(member, ticket)], key=_room, default=None
    )


def _room(member: Member) -> tuple[int, int]:
    return member.lane.free_sequences, member.lane.free_tokens


def _is_open(member: Member, ticket: Ticket) -> bool:
    held = next(iter(member.lane.tickets.values()), None)
    return held is None or not (ticket.job.alone or held.job.alone or member.lane.batcher.full)


def _has_room(member: Member, ticket: Ticket) -> bool:
    lane = member.lane
    return not lane.tickets or (lane.free_sequences > 0 and lane.free_tokens >= ticket.tokens)


def _would_preempt(member: Member, ticket: Ticket) -> bool:
    counts = member.lane.sequences_by_priority
    ahead = sum(count for priority, count in counts.items() if priority >= ticket.priority)
    return ahead < min(member.max_running, counts.total())
