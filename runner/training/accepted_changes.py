"""Lets a changed parameter reach the state that an agent's own `get_state` gave."""

from collections.abc import Iterable
from typing import Any

from runner.config.reading import read_config
from runner.config.values import Binding
from runner.envs.probe import NOT_REPEATABLE
from runner.fingerprint.verdict import Difference
from runner.interface.state import Place, State, name_of, walk
from runner.storage.checkpoint.manifest import Record
from runner.system.text import listing
from runner.training.experiment import Experiment

TASK_KEYS = ("env.", "config.Environment.", "config.Atari.", "data.")


def apply_changes(record: Record, state: State, experiment: Experiment, changes: list[Difference]) -> dict[str, str]:
    """Lets changed parameters take effect. Returns those that restoring `state` would override, each with the reason.

    A number that a parameter sets and training has left alone, as PyTorch's optimizers hold their learning rate, gets
    its new value in `state`.
    """
    bindings = read_config((), stored=record.config).bindings
    saved = dict(walk({"agent": state.get("agent", {})})) if changes else {}
    reasons = {}
    for change in changes:
        key = change.key.removeprefix("config.")
        if change.severity != "meaning" or key == change.key or change.key not in record.fingerprint:
            continue
        # A default is known only by its JSON form, which is exact for numbers alone.
        default = Binding(change.saved, "") if isinstance(change.saved, int | float) else None
        overridden = []
        for place, (old, new) in experiment.state_set_by(key, bindings.get(key, default)).items():
            if all(isinstance(each, int | float) for each in (old, new, saved.get(place))) and saved[place] == old:
                _replace(state, place, new)
            else:
                overridden.append(name_of(place))
        if overridden:
            names = listing(overridden, 1)
            reasons[change.key] = f"it only sets the initial value of {names}, which the checkpoint overwrites"
    return reasons


def _replace(tree: Any, place: Place, value: Any) -> None:
    for key in place[:-1]:
        tree = tree[key]
    tree[place[-1]] = value


def expects_other_play(record: Record, changed_keys: Iterable[str]) -> bool:
    """Whether the environment is known not to repeat itself, or one of these changes may have reached it."""
    is_changed = any(key.startswith((*TASK_KEYS, "source.")) for key in changed_keys)
    return is_changed or record.fingerprint["env.probe"] == NOT_REPEATABLE
