"""Learning beside acting, without giving up exactness."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from runner.state import State


class Overlap:
    """Runs one job at a time on a second thread.

    The caller decides in steps when to `start` and when to `collect`, and in between leaves alone whatever
    the job reads or writes. How fast either thread runs then changes no bit.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="learner")
        self._running: Future[State] | None = None
        self._result: State | None = None

    def start(self, job: Callable[..., State], *arguments: Any) -> None:
        """Starts `job`, which returns a state tree."""
        if self._running is not None or self._result is not None:
            raise RuntimeError("Collect the last job before starting the next.")
        self._running = self._thread.submit(job, *arguments)

    def collect(self) -> State | None:
        """Waits for the job and hands over its result, or None if there is no job."""
        result, self._result = self._wait(), None
        return result

    def get_state(self) -> State:
        """Waits for the job. Its result stays here until `collect`, so saving publishes nothing early."""
        return {"result": self._wait()}

    def set_state(self, state: State) -> None:
        self._wait()
        self._result = state["result"]

    def _wait(self) -> State | None:
        if self._running is not None:
            self._result, self._running = self._running.result(), None
        return self._result
