"""A save does not wait for the learner, and yet holds what the learner leaves."""

import threading

import numpy as np

from runner import Overlap
from runner.interface.packing import pack, unpack
from runner.interface.state import snapshot


def test_a_state_taken_during_a_job_is_that_of_its_end():
    overlap, weights, may_finish = Overlap(), np.zeros(2), threading.Event()

    def job(loss):
        assert may_finish.wait(60), "Taking the state waited for the job."
        weights[:] += 1
        return {"loss": loss}

    overlap.start(job, 0.5)
    parts = {"job": overlap.get_state, "learner": lambda: {"weights": weights}}
    taken = snapshot({name: overlap.when_done(part) for name, part in parts.items()})
    may_finish.set()
    assert overlap.collect() == {"loss": 0.5}
    weights[:] += 10
    overlap.start(job, 0.25)
    overlap.collect()

    saved = unpack(pack(taken))
    assert saved["job"] == {"result": {"loss": 0.5}}
    assert saved["learner"]["weights"].tolist() == [1, 1]
