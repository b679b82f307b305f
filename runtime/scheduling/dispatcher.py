"""Sharing the models between callers: the queue, and which thread runs the next pass.

A blocking call that is alone runs its own passes. Otherwise a worker thread runs everyone's, so that Ctrl-C in
one caller never lands in another's step. The worker ends when nobody is waiting.

The first mode matters on `cuda`, where a worker hands each pass on to a lasting thread. That takes 0.1 ms a pass.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from queue import SimpleQueue
from weakref import WeakSet

from ...errors import ClosedError, ForedraftError, QueueFullError
from ..decoding.request import Request
from ..results import Chunk
from ..speculation.verify_cost import VerifyCost
from .log_records import log_request
from .scheduler import Scheduler
from .step import step

PATIENCE = 0.5  # seconds for which a stream runs ahead of a reader who has not asked for more

_CLOSED = "This generator is closed. Create a new one, or move the call inside its `with`."
_DRAINING = "This generator is closing, and only finishes the calls that it has. Make this one on another."
_DRAIN_POLL = 0.01  # seconds


class Reservation:
    """A place in the queue, held for a request that is still being prepared."""


class _Ticket:
    def __init__(
        self, request: Request, streamed: bool, wake: Callable[[], object], reservation: Reservation | None = None
    ) -> None:
        self.request = request
        self.reservation = reservation
        self.streamed = streamed
        self._wake = wake
        self.news: deque[Chunk | Exception] = deque()
        self.away_since: float | None = None  # when its reader last took a chunk. None while the reader waits
        self.over = False  # set without a lock, since the garbage collector may be what ends a stream
        if request.finish_reason:
            self.post(request.take_chunk())

    def post(self, news: Chunk | Exception) -> None:
        self.news.append(news)
        if isinstance(news, Exception) or news.finish_reason:
            self.over = True
        try:
            self._wake()
        except RuntimeError:  # its event loop is closed
            self.over = True

    def pass_on(self) -> None:
        """Turns the request's new tokens into text, and posts that if it is streamed."""
        request = self.request
        try:
            if self.streamed and request.has_unsent:
                self.post(request.take_chunk())
            else:
                request.spell()
        except Exception as error:
            self.post(error)

    def take(self) -> Chunk:
        news = self.news.popleft()
        if isinstance(news, Exception):
            raise news
        self.away_since = time.monotonic()
        return news


class Dispatcher:
    def __init__(self, scheduler: Scheduler, verify_cost: VerifyCost, max_queue: int) -> None:
        self.scheduler = scheduler
        self.verify_cost = verify_cost
        self._max_queue = max_queue
        self._closed: str | None = None  # once it is closed, the message that says why
        self._is_draining = False
        self._start_empty()

    def _start_empty(self) -> None:
        self._tickets: list[_Ticket] = []  # oldest first, and replaced whole
        self._reservations: set[Reservation] = set()
        self._worker: threading.Thread | None = None
        # What draining waits for. Weak, since a stream that is dropped before its first chunk never says so.
        self._under_way: WeakSet[Reservation | Request] = WeakSet()
        self._state = threading.RLock()  # for those four, `_closed` and `_is_draining`
        self._turn = threading.RLock()  # for the scheduler and the models
        self._gate = threading.RLock()  # held while waiting for the turn, which the worker would else take again

    @contextmanager
    def taking_call(self) -> Iterator[Reservation]:
        """Count a call as under way during the block, so that draining waits for it.

        Raises `ClosedError` if the dispatcher takes no new calls.
        """
        call = Reservation()
        with self._state:
            self.require_taking_calls()
            self._under_way.add(call)
        try:
            yield call
        finally:
            self._under_way.discard(call)

    def expect(self, request: Request) -> None:
        """Make draining wait for `request`, even though its chunks have not been asked for yet."""
        self._under_way.add(request)

    @contextmanager
    def reserve(self) -> Iterator[Reservation]:
        """Hold a place in the queue for a new call, until `achunks` fills it or the block ends.

        Draining waits for the block. Raises `QueueFullError` if there is no room, and `ClosedError` if the dispatcher
        takes no new calls.
        """
        with self.taking_call() as reservation:
            with self._state:
                self._require_room(self._wanted())
                self._reservations.add(reservation)
            try:
                yield reservation
            finally:
                self._reservations.discard(reservation)

    def chunks(self, request: Request, streamed: bool) -> Generator[Chunk, None, None]:
        """Run `request` and yield its chunks: one for each step if `streamed`, or else one with the whole output.

        The request joins the queue at the first `next`.
        """
        woken: SimpleQueue[None] = SimpleQueue()  # serves as an Event, in a tenth of the time
        with self._serving(_Ticket(request, streamed, partial(woken.put, None))) as ticket:
            while True:
                while not ticket.news:
                    while not woken.empty():
                        woken.get()
                    if self._enlist(ticket, may_drive=True):
                        self._drive(ticket)
                    elif not ticket.news:
                        woken.get()
                yield (chunk := ticket.take())
                if chunk.finish_reason:
                    return

    async def achunks(
        self, request: Request, streamed: bool, reservation: Reservation | None = None
    ) -> AsyncGenerator[Chunk, None]:
        woken = asyncio.Event()
        loop = asyncio.get_running_loop()
        wake = partial(loop.call_soon_threadsafe, woken.set)
        with self._serving(_Ticket(request, streamed, wake, reservation)) as ticket:
            while True:
                while not ticket.news:
                    woken.clear()
                    self._enlist(ticket, may_drive=False)
                    await woken.wait()
                yield (chunk := ticket.take())
                if chunk.finish_reason:
                    return

    def counts(self) -> tuple[int, int]:
        """How many requests are running, and how many wait or are being prepared."""
        live = [ticket for ticket in self._tickets if not ticket.over]
        admitted = self.scheduler.running
        running = sum(ticket.request in admitted for ticket in live)
        return running, len(live) - running + len(self._reservations)

    @contextmanager
    def between_passes(self) -> Iterator[None]:
        with self._gate, self._turn:
            self.require_open()
            if backlog := self.scheduler.target.backlog:  # it is others' work, which this caller's Ctrl-C must not end
                kept = [*backlog]
                backlog.clear()
                try:
                    yield
                finally:
                    backlog.extend(kept)
            else:
                yield

    def stop_taking_calls(self) -> None:
        with self._state:
            self._is_draining = True

    def drain(self, seconds: float) -> None:
        """Stop taking new calls, and wait up to `seconds` for those under way to finish."""
        self.stop_taking_calls()
        deadline = time.monotonic() + seconds
        while self._under_way and not self._closed and time.monotonic() < deadline:
            time.sleep(_DRAIN_POLL)

    def close(self, free: Callable[[], object]) -> None:
        """Ends every call with an error, and calls `free` once no pass is running."""
        with self._state:
            self._closed = self._closed or _CLOSED
        with self._gate, self._turn:
            for ticket in self._tickets:
                if not ticket.over:
                    ticket.post(ClosedError(self._closed))
            self._tickets = []
            free()

    def require_open(self) -> None:
        if self._closed:
            raise ClosedError(self._closed)

    def require_taking_calls(self) -> None:
        self.require_open()
        if self._is_draining:
            raise ClosedError(_DRAINING)

    def after_fork(self, can_go_on: bool, otherwise: str) -> None:
        """Reset the dispatcher in a forked child, where the other threads and their requests are gone.

        Unless `can_go_on` is true and no pass was running at the fork, it closes, with `otherwise` as the error
        message.
        """
        was_between_passes = self._turn.acquire(blocking=False)
        self._start_empty()
        if not (can_go_on and was_between_passes):
            self._closed = self._closed or otherwise

    @contextmanager
    def _serving(self, ticket: _Ticket) -> Iterator[_Ticket]:
        """Wrap the time in which a ticket's reader may ask for chunks. Afterwards, end the ticket and log it."""
        failure: type[Exception] | None = None
        try:
            yield ticket
        except Exception as error:
            failure = type(error)
            raise
        finally:
            ticket.over = True
            log_request(ticket.request, failure)
            self._under_way.discard(ticket.request)

    def _require_room(self, tickets: list[_Ticket]) -> None:
        count = len(tickets) + len(self._reservations)
        if count >= (limit := self.scheduler.limits.sequences + self._max_queue):
            raise QueueFullError(
                f"The queue is full: {count} requests are running or waiting. Try again later, or raise `max_queue`.",
                limit,
            )

    def _enlist(self, ticket: _Ticket, may_drive: bool) -> bool:
        """Queue a ticket whose reader is waiting for a chunk, and see that some thread will run its passes.

        Returns True if the reader is to run the next pass itself. Otherwise the worker runs, and is started if need be.
        """
        with self._state:
            self.require_open()
            is_new = not ticket.request.queued
            ticket.away_since = None
            tickets = self._wanted()
            if ticket not in tickets and not ticket.over:
                if ticket.reservation:
                    self._reservations.discard(ticket.reservation)
                elif is_new:
                    self._require_room(tickets)
                ticket.request.queued = True
                self._tickets = tickets = [*tickets, ticket] if is_new else [ticket, *tickets]
            if self._worker is None and may_drive and tickets == [ticket]:
                return True
            if self._worker is None:
                worker = threading.Thread(target=self._work, name="foredraft")
                worker.start()
                self._worker = worker
            return False

    def _wanted(self) -> list[_Ticket]:
        """Drop the tickets that are over or whose readers are away, and return the rest.

        A stream that nobody reads leaves the queue, and its sequence slot, until its reader has caught up.
        """
        absent = time.monotonic() - PATIENCE
        self._tickets = [t for t in self._tickets if not t.over and (t.away_since is None or t.away_since > absent)]
        return self._tickets

    def _drive(self, ticket: _Ticket) -> None:
        with self._gate, self._turn:
            if not self._closed and self._tickets == [ticket] and not ticket.over:
                self._step([ticket])

    def _work(self) -> None:
        while True:
            with self._gate:
                pass
            with self._turn:
                with self._state:
                    tickets = self._wanted()
                    if self._closed or not tickets or self._worker is not threading.current_thread():
                        self._worker = None if self._worker is threading.current_thread() else self._worker
                        return
                try:
                    self._step(tickets)
                except BaseException as error:  # or its callers would wait for good. A Rust panic is no Exception
                    for ticket in tickets:
                        ticket.post(error if isinstance(error, Exception) else RuntimeError(repr(error)))

    def _step(self, tickets: list[_Ticket]) -> None:
        scheduler = self.scheduler
        waiting = {ticket.request: ticket for ticket in tickets}
        backlog = scheduler.target.backlog
        if (running := scheduler.running.keys()) != waiting.keys():
            if backlog and running - waiting.keys():  # or another's Ctrl-C could land in an absent reader's text
                backlog.clear()
            scheduler.release_all_but(waiting)
            self._admit(tickets)
        scheduler.keep_within_budget()
        if batch := scheduler.next_batch():
            step(batch, scheduler.target, self.verify_cost)
        for request, seq in batch.items():
            if request.error or request.finish_reason:
                seq.release()
                self._under_way.discard(request)  # its chunks can still be read after closing
                waiting[request].post(request.error or request.take_chunk())
            elif backlog is None or request.new_tokens < 2:  # a first token waits for nothing
                waiting[request].pass_on()
            else:
                backlog.append(waiting[request].pass_on)

    def _admit(self, tickets: list[_Ticket]) -> None:
        """Admit waiting requests to sequence slots, oldest first.

        Later requests may overtake one that lacks room, but only while older ones would keep it waiting anyway.
        """
        scheduler = self.scheduler
        running = set(scheduler.running)
        older: list[Request] = []  # the running requests that are ahead of this one in the queue
        for ticket in tickets:
            request = ticket.request
            if request in running:
                older.append(request)
                continue
            if len(running) >= scheduler.limits.sequences:
                return
            try:
                if scheduler.would_repeat_a_prefill(request):
                    running.add(request)  # its place is kept
                elif scheduler.admit(request):
                    running.add(request)
                    older.append(request)
                elif scheduler.fits(request, older):
                    return
            except ForedraftError as error:  # no memory for another KV cache
                ticket.post(error)
