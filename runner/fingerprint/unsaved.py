"""Finds the attributes that a user's agent changes as it trains, and that `set_state` does not bring back."""

import re
from collections.abc import Mapping

from runner.backends import lookup
from runner.interface.agent import Agent
from runner.interface.attributes import attributes_of
from runner.interface.packing import digest_of
from runner.interface.state import State, named_leaves, walk
from runner.system.project import OWN_PACKAGES

PREFIX = "unsaved."
REMEDY = (
    "Add it to get_state and set_state. If it cannot influence training, as a cache or a timer, "
    "list its name in the class's unsaved_attributes."
)


class AttributeWatch:
    """`agent` must be newly built. What it has by then follows from its config, and is left out."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        packages = [kind.__module__.partition(".")[0] for kind in type(agent).__mro__]
        self.is_needed, self._is_variant = packages[0] not in OWN_PACKAGES, "agents" in packages
        self._at_first = self._look({"agent": agent.get_state()}) if self.is_needed else {}
        self._first_leaves = _digests(agent.get_state()) if self.is_needed else {}

    def changed(self, state: State) -> dict[str, str]:
        """The attributes that are no longer as at first. `state` is what is being saved."""
        if not self.is_needed:
            return {}
        return {name: value for name, value in self._look(state).items() if self._at_first.get(name) != value}

    def lost(self, changed: Mapping[str, str], saved: State, restored: Agent) -> dict[str, tuple[str, str]]:
        """By key, what was there at the save and what is there in the restored agent.

        Args:
            changed: What `changed` gave at the save.
            saved: What the agent's `get_state` gave then.
        """
        now = attributes_of(restored, "self") if changed else {}
        found: dict[str, tuple[str, str]] = {}
        for name, then in changed.items():
            if now.get(name) != then:
                attribute = re.split(r"[\[)]", name.partition("self.")[2])[0]
                found.setdefault(PREFIX + attribute, (f"{name} was {then}", now.get(name, "missing")))
        for name in self._not_taken_back(saved, restored):
            part = name.partition(".")[0]
            if not any(f"{key}.".startswith(f"{PREFIX}{part}.") for key in found):
                found[PREFIX + part] = (f"the state's {name} had a new value", "as in a new agent")
        return found

    def _not_taken_back(self, saved: State, restored: Agent) -> list[str]:
        """The leaves that `get_state` gave and `set_state` ignored."""
        if not self.is_needed:
            return []
        then, now = _digests(saved), _digests(restored.get_state())
        return [name for name, first in self._first_leaves.items() if then.get(name, first) != first == now.get(name)]

    def _look(self, state: State) -> dict[str, str]:
        # Walking waits for a learner thread, so that the attributes hold still. Our own learners touch none of them.
        own_state = {} if self._is_variant else state["agent"]
        saved = [leaf for _, leaf in walk([own_state, self._agent.policy.variables])]
        # These need no second hash. But restoring replaces a JAX array, which leaves any other name for it behind.
        return attributes_of(self._agent, "self", skipped={id(leaf) for leaf in saved if not _is_immutable(leaf)})


def _digests(state: State) -> dict[str, str]:
    return {name: digest_of(leaf) for name, leaf in named_leaves(state).items()}


def _is_immutable(leaf: object) -> bool:
    backend = lookup.of_tensor(leaf)
    return backend is not None and backend.is_immutable
