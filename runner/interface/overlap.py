"""Learning beside acting, without giving up exactness."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, ClassVar

from runner.interface.state import State, snapshot


class Overlap:
    """Runs one job at a time on a second thread.

    The caller decides in steps when to `start` and when to `collect`, and in between leaves alone whatever
    the job reads or writes. How fast either thread runs then changes no bit.
    """

    # Under --debug, jobs run at once on the caller's thread.
    runs_inline = False
    _all: ClassVar["weakref.WeakSet[Overlap]"] = weakref.WeakSet()

    def __init__(self) -> None:
        Overlap._all.add(self)
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="learner")
        self._running: Future[State] | None = None
        self._result: State | None = None
        self._reading: Future[State] | None = None

    @staticmethod
    def wait_for_all() -> None:
        """For the runner, before it reads what a job may be writing. No result is handed over."""
        wait([job for each in Overlap._all for job in (each._running, each._reading) if job])

    def start(self, job: Callable[..., State], *arguments: Any) -> None:
        """Starts `job`, which returns a state tree."""
        if self._running is not None or self._result is not None:
            raise RuntimeError("Collect the last job before starting the next.")
        if self.runs_inline:
            self._result = job(*arguments)
        else:
            self._running = self._thread.submit(job, *arguments)

    def collect(self) -> State | None:
        """Waits for the job and hands over its result, or None if there is no job."""
        if self._reading is not None:
            self._reading.result()
        result = self.get_state()["result"]
        self._running = self._result = self._reading = None
        return result

    def get_state(self) -> State:
        """Waits for the job. Its result stays here until `collect`, so saving publishes nothing early."""
        return {"result": self._result if self._running is None else self._running.result()}

    def set_state(self, state: State) -> None:
        self.collect()
        self._result = state["result"]

    def when_done(self, get_state: Callable[[], State]) -> State | Future[State]:
        """For a state tree: what `get_state` will give once the job is done. A save then need not wait for it."""
        if self._running is None:
            return get_state()
        self._reading = self._thread.submit(lambda: snapshot(get_state()))
        return self._reading
