"""Keeps a turn's light packs until its end, and then runs those of each lane at once."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from batchloom_server.engine import measuring
from batchloom_server.engine.admission import Admission
from batchloom_server.engine.dispatch import Dispatcher
from batchloom_server.engine.ledger import Ledger
from batchloom_server.engine.tasks import Sized

_MOST_BATCHES = 64


@dataclass(slots=True)
class _Lot:
    packs: list[Sized]
    requests: int
    rows: int
    output_bytes: int


class Gathering:
    def __init__(self, ledger: Ledger, dispatcher: Dispatcher, admission: Admission) -> None:
        self._ledger = ledger
        self._dispatcher = dispatcher
        self._admission = admission
        self.lots: dict[Hashable, _Lot] = {}

    def take(self, sized: Sized) -> None:
        """Keep a pack if it is light and nothing is ahead of it. Otherwise admit it to its queue."""
        pack, route, _, _, output_bytes, is_sound = sized
        station = route.station
        lane = (station, route.plan.signature, pack.ask.low_priority)
        lot = self.lots.get(lane)
        is_free = station.never_waits and not station.pool.waiting and station.queue.can_run()
        if is_free and is_sound and not (pack.timeouts and _has_expired(sized)):
            requests = len(output_bytes)
            rows, nbytes = requests * route.plan.rows, sum(output_bytes)
            if (
                lot
                and lot.packs[0].route.limit == route.limit
                and self._fits(sized, lot.requests + requests, lot.rows + rows, lot.output_bytes + nbytes)
            ):
                lot.packs.append(sized)
                lot.requests += requests
                lot.rows += rows
                lot.output_bytes += nbytes
                return
            if self._fits(sized, requests, rows, nbytes):
                self.lots[lane] = _Lot([sized], requests, rows, nbytes)
                return self._run([lot]) if lot else None
        # Those that came first queue ahead of the pack that could not join them.
        for each in (*self.lots.pop(lane).packs, sized) if lot else (sized,):
            self._admission.admit(each)

    def run(self) -> None:
        lots, self.lots = self.lots, {}
        self._run(lots.values())

    def _fits(self, sized: Sized, requests: int, rows: int, output_bytes: int) -> bool:
        route, ledger = sized.route, self._ledger
        queue, limit = route.station.queue, route.limit
        if rows <= limit:
            rows = queue.padded(rows)
        elif route.plan.rows > limit or rows > _MOST_BATCHES * limit or queue.allowed_batch_sizes:
            return False
        is_light = self._dispatcher.is_light(rows * route.plan.row_bytes, output_bytes, requests)
        return is_light and not measuring.lack_of_room(ledger.budget, len(ledger.tasks), output_bytes)

    def _run(self, lots: Iterable[_Lot]) -> None:
        for sized in self._dispatcher.run_at_once([lot.packs for lot in lots]):
            self._admission.admit(sized)


def _has_expired(sized: Sized) -> bool:
    return any(timeout is not None and timeout <= 0 for timeout in sized.pack.timeouts)
