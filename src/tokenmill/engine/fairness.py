"""The rules by which requests take turns. For equal requests they all come down to first come, first served."""

import collections
from collections.abc import Mapping

from .sequence import SequenceGroup, SequenceState, Share

_MUCH = 8  # so many times the size makes one request much larger than another
_USUAL_OUTPUT = 256  # tokens
_LEAST_PROGRESS = 64  # tokens, between one displacement of a sequence and the next


def prefill_order(backlogs: Mapping[SequenceGroup, int], step: int) -> list[SequenceGroup]:
    """Takes the prompt tokens that each request has left, oldest first, and returns the requests in order of service.

    That is shortest remaining work first, where a client's requests weigh the more, the more of them there are. The
    oldest request is never passed over twice in a row, so none starves.
    """
    rivals = collections.Counter(group.client for group in backlogs)
    oldest = next(iter(backlogs))
    overdue = oldest if oldest.last_prefill < step - 1 else None
    return sorted(backlogs, key=lambda group: (group is not overdue, backlogs[group] * rivals[group.client]))


def prefill_allowance(group: SequenceGroup, smallest_other: int, step_tokens: int) -> int:
    """Returns how many prompt tokens a request may put into a step that it shares with a request of the given size.

    The others wait for all of a step, so a prompt goes in small chunks while a much smaller request is beside it.
    """
    if group.prompt_tokens < _MUCH * smallest_other:
        return step_tokens
    return max(smallest_other, step_tokens // _MUCH, 1)


def is_much_shorter(sequence: SequenceState, other: SequenceState) -> bool:
    return _MUCH * len(sequence.tokens) <= len(other.tokens)


def preemption_rank(sequence: SequenceState) -> tuple[bool, int, int]:
    """The running sequence of the highest rank is the first to give way, and among equals the youngest."""
    return sequence.stalled, sequence.group.client_share.running, sequence.group.running


def protection(resumed: SequenceState) -> int:
    """Returns how far a sequence that resumes must come before it is displaced for its size again.

    It gains as much as it has lost, which with recurrent layers can be all. So it ends, however many short ones come.
    """
    if not resumed.preempted_at:
        return 0
    lost = resumed.preempted_at - resumed.computed
    return min(resumed.preempted_at + max(lost, _LEAST_PROGRESS), len(resumed.tokens) + _LEAST_PROGRESS)


def _holds_too_much(share: Share, rival: Share) -> bool:
    return share.running >= rival.running + 2 and share.unfinished > rival.unfinished


def may_displace(waiting: SequenceState, running: SequenceState) -> bool:
    """Whether a waiting sequence may have the place and the pages of a running one, which goes on later."""
    ours = waiting.group
    theirs = running.group
    if ours is theirs:
        return False
    if theirs.paused or (running.stalled and waiting.is_prepared):
        return True
    if _holds_too_much(theirs.client_share, ours.client_share):
        return True
    if ours.client != theirs.client and ours.client_share.running >= theirs.client_share.running:
        return False
    if _holds_too_much(theirs, ours):
        return True
    if running.computed < running.protected_until:
        return False
    will_be_larger = running.max_length >= _MUCH * waiting.max_length
    is_larger = len(running.tokens) >= _MUCH * (len(waiting.tokens) + _USUAL_OUTPUT)
    return not ours.running and (will_be_larger or is_larger)
