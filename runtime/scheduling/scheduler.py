"""Which lane a request gets, and whose cache goes when the budget is spent."""

from collections.abc import Callable, Collection

from ...engines.backend import Backend
from ..decoding.model_runner import CachedModel
from ..decoding.request import Request
from .sequence_slot import Lane

_REWRITTEN = 4  # tokens at a prompt's end that a template may write differently in the next turn
_HEADROOM = 32  # a request is admitted only with this fraction of the context to grow into


class Pool:
    """Lanes are opened as they are needed. `budget` is in tokens of the target's caches, and at least a context."""

    def __init__(self, target: Backend, open_lane: Callable[[int], Lane], budget: int) -> None:
        self.target = target
        self.lanes = [open_lane(0)]
        self.limits = self.lanes[0].target.limits
        self._open_lane, self._budget = open_lane, budget
        self._turns = 0
        self._oldest_first = False

    @property
    def busy(self) -> dict[Request, Lane]:
        return {lane.request: lane for lane in self.lanes if lane.request}

    def dismiss_all_but(self, requests: Collection[Request]) -> None:
        for lane in self.lanes:
            if lane.request and lane.request not in requests:
                lane.dismiss()

    def seat(self, request: Request) -> bool:
        """False if it must wait."""
        if busy := self.busy:
            headroom = self.limits.context // _HEADROOM
            claimed = sum(len(each.tokens) + min(each.room, headroom) for each in (*busy, request))
            if len(busy) == self.limits.sequences or claimed > self._budget:
                return False
        lane = self._lane_for(request.tokens)
        lane.seat(request)
        lane.used_at = self._turns = self._turns + 1
        return True

    def _lane_for(self, tokens: list[int]) -> Lane:
        """A free one if there is any, with the longest start of `tokens` that some cache holds.

        That cache is overwritten only for the next turn of its own conversation, or if there is no room for a copy.
        """
        shared = {lane: lane.target.reusable(tokens) for lane in self.lanes}
        source = max(self.lanes, key=lambda lane: (shared[lane], not lane.request))
        count, in_use = shared[source], sum(len(request.tokens) for request in self.busy)
        if not source.request and (
            count >= min(source.target.held, max(source.last_prompt - _REWRITTEN, source.last_prompt / 2))
            or in_use + source.target.held + len(tokens) > self._budget
            or (not self.limits.copies and 2 * count > source.target.held)
        ):
            return source
        place = self._least_missed()
        if (place.request or place.target.held) and len(self.lanes) < self.limits.sequences:
            self.lanes.append(place := self._open_lane(len(self.lanes)))
        if self.limits.copies and count > shared.get(place, 0):
            place.filled = max(place.filled, count)
            self._drop_idle(spared=(source, place))
            place.copy_from(source, tokens)
        return place

    def borrow(self, tokens: int) -> CachedModel:
        """A cache to fill until the next pass. A request that it is taken from reads its tokens again."""
        lane = self._least_missed()
        lane.filled, lane.last_prompt = max(lane.filled, tokens), tokens
        self._drop_idle(spared=[lane])
        return lane.target

    def keep_within_budget(self) -> None:
        """The latest requests lose their lanes if need be. They wait, and then read their tokens again."""
        if not self._is_over():
            return
        self._drop_idle()
        while self._is_over() and len(busy := self.busy) > 1:
            busy[max(busy, key=lambda request: request.called_at)].empty()

    def next_pass(self) -> dict[Request, Lane]:
        """All that decode, and about one chunk of prompts. They come first in turn, for the first pick of rows."""
        busy = self.busy
        if len(busy) < 2:
            return busy
        self._turns += 1
        backlogs = {request: lane.target.backlog(request.tokens) for request, lane in busy.items()}
        # The oldest prompt and the shortest alternate, so that neither kind holds up the other.
        oldest = self._oldest_first = not self._oldest_first
        rows = 0
        for request in sorted(filter(backlogs.get, busy), key=lambda r: r.called_at if oldest else backlogs[r]):
            if rows >= self.limits.widest_prefill:
                del busy[request]
            rows += backlogs[request]
        chosen = sorted(busy.items(), key=lambda pair: pair[1].used_at)[: self.target.per_pass]
        for _, lane in chosen[: 1 if len(chosen) == len(busy) else None]:
            lane.used_at = self._turns
        return dict(chosen)

    def _least_missed(self) -> Lane:
        return min(self.lanes, key=lambda lane: (bool(lane.request), bool(lane.target.held), lane.used_at))

    def _drop_idle(self, spared: Collection[Lane] = ()) -> None:
        if not self._is_over():
            return
        for lane in self.lanes:
            if lane.filled > lane.needed and lane not in spared:
                lane.trim()
        for lane in sorted(self.lanes, key=lambda lane: lane.used_at):
            if lane.filled and not lane.request and lane not in spared and self._is_over():
                lane.empty()

    def _is_over(self) -> bool:
        total = 0
        for lane in self.lanes:
            lane.filled = max(lane.filled, lane.needed)
            total += lane.filled
        return total > self._budget
