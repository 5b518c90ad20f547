"""Puts Dopamine's weights, optimizer, counters and replay into a newly built DQN, C51 or Rainbow."""

import array
import contextlib
from typing import Any

import numpy as np

from runner.commands.dopamine import pickles
from runner.commands.dopamine.files import Iteration, damaged
from runner.commands.dopamine.replay import NO_SLOT, SavedReplay, has_replay
from runner.commands.dopamine.weights import Weights
from runner.interface.restoring import assign
from runner.system.console import Progress, say
from runner.training.experiment import Experiment


def load_state(
    experiment: Experiment, iteration: Iteration, weights: Weights, *, weights_only: bool
) -> tuple[int, list[str]]:
    """Returns the step that the agent is now at, and the parts that it got."""
    agent: Any = experiment.agent  # A DQN, which the runner may not import.
    assign(agent.policy.variables, weights.online)
    agent.adopt_policy()
    if weights_only:
        say("Imported: weights.")
        return 0, ["weights"]

    steps = _read_steps(iteration) if iteration.counters.exists() else None
    replay = SavedReplay(iteration, experiment.envs.spec) if has_replay(iteration) else None
    slots = _observe(experiment, replay) if replay else np.zeros(0, np.int64)
    transitions = int(np.count_nonzero(slots != NO_SLOT))

    step = steps or 0
    # Learning from a replay of a few rows would wreck the weights, so the policy first plays what a warm-up lacks.
    lacking = max(0, min(step, agent.warmup_steps) - transitions)
    errors = _errors(replay, slots) if replay and agent.prioritized else None
    fits = agent.load_imported(step, lacking, {"target": weights.target, "optimizer": weights.optimizer}, errors)
    got = {
        "weights": True,
        "target network": fits["target"],
        "optimizer": fits["optimizer"],
        "counters": steps is not None,
        "replay": replay is not None,
    }
    if replay and agent.prioritized:
        got["priorities"] = errors is not None

    parts = [part for part, is_imported in got.items() if is_imported]
    say(f"Imported: {', '.join(parts)}" + (f"; {transitions:,} steps of replay." if replay else "."))
    if others := [part for part in got if part not in parts]:
        say(f"Missing from the checkpoint or unfit for this config, so initialized afresh: {', '.join(others)}.")
    if len(slots) > (capacity := experiment.parameters["Replay.capacity"].value):
        say(f"Replay.capacity keeps only the newest {capacity:,} rows of {len(slots):,}.")
    if lacking:
        say(f"Learning will wait {lacking:,} steps, while the policy fills the replay.")
    return step, parts


def _read_steps(iteration: Iteration) -> int:
    match pickles.load(iteration.counters):
        case {"training_steps": int(steps)} if 0 <= steps < 2**63:
            return int(steps)
    raise damaged(iteration.counters, "it holds no count of training_steps")


def _observe(experiment: Experiment, replay: SavedReplay) -> np.ndarray:
    """Returns Dopamine's slot for each row that the agent was given."""
    slots = array.array("q")
    with contextlib.closing(Progress(0, replay.length, "Importing the replay")) as progress:
        for slot, step in replay.time_steps():
            experiment.agent.observe(step)
            slots.append(slot)
            progress.advance(int(slot != NO_SLOT))
    return np.array(slots)


def _errors(replay: SavedReplay, slots: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Dopamine's priority is the square root of the loss."""
    saved = replay.priorities()
    if saved is None:
        return None
    return np.where(slots == NO_SLOT, 0, saved.by_slot[slots].astype(float) ** 2), float(saved.highest) ** 2
