"""Two ways in which a run that the harness forks does less than a user's, unless its test is marked `in_full`."""

import math
from unittest import mock

from runner.training import loop, rehearsal

_WITNESS_STEPS = 100
_after_a_save = loop.after_a_save


def _shorter_witness(*arguments, **options):
    """The real one is longer than most runs here. This one too waits for three updates and an episode's end."""
    length = _after_a_save(*arguments, **options)
    return length._replace(enough=_WITNESS_STEPS, most=length.most if length.most > length.enough else _WITNESS_STEPS)


def apply():
    mock.patch.object(loop, "after_a_save", _shorter_witness).start()
    # A rehearsal starts a cold process, and a short run would hold one whenever the machine is busy.
    mock.patch.multiple(rehearsal, _STEPS_BEFORE=math.inf, _SECONDS_BEFORE=math.inf).start()
