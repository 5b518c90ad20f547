"""Keeps an evaluation from changing training: its shared state, its policy, its files and its working folder."""

import contextlib
import os
from collections.abc import Iterator

from runner.envs.probe import SharedState
from runner.envs.simulator import Family
from runner.fingerprint.usage import USAGE
from runner.interface.agent import Overlap, Policy
from runner.interface.packing import leaf_digests
from runner.system.errors import UsageError, require
from runner.system.text import listing
from runner.training.agent import weights_of
from runner.training.policy_state import PolicyState


class Apart:
    """`trained_in` is the family of training."""

    def __init__(self, trained_in: Family, shared: SharedState, policy_state: PolicyState, policy: Policy) -> None:
        self._trained_in, self._shared, self._policy_state, self._policy = trained_in, shared, policy_state, policy
        self._files_of_evaluations: set[str] = set()

    @contextlib.contextmanager
    def playing(self, family: Family) -> Iterator[None]:
        if self._shared.has_modules:
            Overlap.wait_for_all()  # What its jobs change must not be undone.
        known = len(self._shared.stuck)
        with self.sparing_files(family), self._shared.kept(self._policy_state.kept()):
            before = leaf_digests(weights_of(self._policy))
            yield
            after = leaf_digests(weights_of(self._policy))
        if changed := [name for name, digest in after.items() if before.get(name) != digest]:
            raise UsageError(
                f"Evaluation changed policy.{changed[0]}, and so would change training. A policy must change nothing "
                "when it is called: run batch normalization and the like in inference mode there."
            )
        stuck = self._shared.stuck[known:]
        require(
            not stuck,
            f"An evaluation changed {listing(stuck)}, which training uses too, and which cannot be put back. "
            "Keep that in the environment's own attributes, or bind Environment.in_workers = True.",
        )

    @contextlib.contextmanager
    def sparing_files(self, family: Family) -> Iterator[None]:
        """A held-out environment may write files of its own, which are those that it is the first to write."""
        with contextlib.chdir(os.getcwd()):
            if family is self._trained_in:
                yield
                return
            before = USAGE.outputs().keys()
            family.spared_files = frozenset(before - self._files_of_evaluations)
            yield
            self._files_of_evaluations |= USAGE.outputs().keys() - before
