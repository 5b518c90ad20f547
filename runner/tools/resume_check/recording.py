"""Trains for a short while in this process, and notes digests of all that happens."""

import contextlib
import dataclasses
import time
from pathlib import Path

import numpy as np

from runner.config.values import Config
from runner.interface.attributes import attributes_of
from runner.interface.packing import digest_of, pack
from runner.interface.state import name_of, snapshot, walk
from runner.storage.checkpoint.files import Checkpoint, write_checkpoint
from runner.storage.checkpoint.manifest import Record
from runner.training import initial_state
from runner.training.agent_state import agent_tree
from runner.training.experiment import Experiment
from runner.training.loop import take_step

# Without --steps, the stop comes after this much learning and the end as long after it, unless time is up first.
_LEAST_STEPS, _LEAST_UPDATES = 300, 3
_SECONDS_BEFORE, _SECONDS_AFTER = 15, 5
# A large state is looked at less often.
_HASHED_BYTES_PER_STEP = 500_000


@dataclasses.dataclass
class Recording:
    """What one process saw.

    Attributes:
        digests: By step and then by name, in the order in which things happened.
        attributes: Those of the agent, and of the environment's layers that save themselves, at the stop.
        faults: What was wrong by itself, without comparing it to another run.
    """

    digests: dict[int, dict[str, str]] = dataclasses.field(default_factory=dict)
    stop: int = 0
    updates: int = 0
    attributes: dict[str, str] = dataclasses.field(default_factory=dict)
    faults: list[str] = dataclasses.field(default_factory=list)


def straight(config: Config, device: str, steps: int | None, folder: Path | None) -> Recording:
    """From the start to the end. On the way it saves into `folder`, if there is one."""
    with contextlib.closing(_Observer(config, device)) as run:
        initial_state.begin(run.experiment)
        run.note_environment()
        run.note(run.state_digests())
        deadline = time.monotonic() + _SECONDS_BEFORE
        if steps is None:
            while (run.step < _LEAST_STEPS or run.recording.updates < _LEAST_UPDATES) and time.monotonic() < deadline:
                run.advance()
        # One step more, since an agent that has just learned has the least to lose.
        run.advance_to(max(run.step, (steps or 0) // 2) + 1)
        stop = run.step
        if folder is not None:
            run.save(folder)
        run.advance()  # However short the check, the resumed run must take a step.
        deadline = time.monotonic() + _SECONDS_AFTER
        while run.step < (steps or 2 * stop) and (steps or time.monotonic() < deadline):
            run.advance()
        run.note(run.state_digests())
        return run.recording


def resumed(config: Config, device: str, last_step: int, folder: Path) -> Recording:
    with contextlib.closing(_Observer(config, device)) as run:
        checkpoint = Checkpoint.open(folder)
        run.step = checkpoint.record.step
        state = checkpoint.read_state()
        initial_state.restore_agent(run.experiment, checkpoint.read_policy(), state)
        if initial_state.restore_envs(run.experiment, state, may_differ=True):
            run.recording.faults.append("The environment does not come back as it was saved.")
        run.mark_stop()
        run.advance_to(last_step)
        run.note(run.state_digests())
        return run.recording


class _Observer:
    def __init__(self, config: Config, device: str) -> None:
        self.experiment = Experiment(config, device, "check")
        self.recording, self.step = Recording(), 0
        self._steps_between_looks = 1
        if fault := self.experiment.probe.hook_fault:
            self.recording.faults.append(fault)

    def advance_to(self, step: int) -> None:
        while self.step < step:
            self.advance()

    def advance(self) -> None:
        envs = self.experiment.envs
        actions, _, _, learned = take_step(self.experiment.agent, envs, envs.waiting())
        self.step += envs.spec.envs
        self.recording.updates += bool(learned)
        self.note({"the action": digest_of(np.asarray(actions))})
        self.note_environment()
        if self.step // envs.spec.envs % self._steps_between_looks == 0:
            self.note(self.state_digests())
        self.note({f"the logged {name}": digest_of(float(value)) for name, value in learned.items()})

    def note(self, digests: dict[str, str]) -> None:
        self.recording.digests.setdefault(self.step, {}).update(digests)

    def note_environment(self) -> None:
        self.note({"the environment": digest_of(vars(self.experiment.envs.waiting()))})

    def state_digests(self) -> dict[str, str]:
        leaves = dict(walk(agent_tree(self.experiment.agent)))
        packed = {name_of(place): pack({"leaf": leaf}) for place, leaf in leaves.items()}
        groups = [each.arrays for each in packed.values()]
        groups += [blob.arrays for each in packed.values() for blob in each.blobs.values()]
        size = sum(array.nbytes for group in groups for array in group.values())
        self._steps_between_looks = 1 << (size // _HASHED_BYTES_PER_STEP).bit_length()
        # A leaf that only one run has would otherwise go unnoticed.
        keys = {"the keys of the state": digest_of(sorted(packed))}
        return {name: each.digest() for name, each in packed.items()} | keys

    def mark_stop(self) -> None:
        first, second = self.state_digests(), self.state_digests()
        if changed := [name for name in first if first[name] != second.get(name)]:
            self.recording.faults.append(f"Calling get_state changes {changed[0]}. It must change nothing.")
        self.note(first)
        self.recording.stop, self.recording.attributes = self.step, attributes_of(self.experiment.agent, "self")
        self.recording.attributes |= self.experiment.envs.members[0].simulator.attributes(inherited_hooks_only=False)

    def save(self, folder: Path) -> None:
        policy, state = self.experiment.policy_arrays(), snapshot(self.experiment.get_state(self.step))
        write_checkpoint(folder, Record(self.step, "", "", {}, [], [], [], {}), policy, state, None)
        self.mark_stop()

    def close(self) -> None:
        self.experiment.envs.close()
