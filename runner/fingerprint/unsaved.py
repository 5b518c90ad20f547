"""Finds the attributes that a user's agent changes as it trains, and that `set_state` does not bring back."""

import re
from collections.abc import Mapping

from runner.backends import lookup
from runner.interface.agent import Agent
from runner.interface.attributes import attributes_of
from runner.interface.state import State, walk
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

    def changed(self, state: State, *, skip_saved: bool = True) -> dict[str, str]:
        """The attributes that are no longer as at first. `state` is what is being saved.

        `skip_saved` leaves out the arrays in `state`, which spares hashing them a second time.
        """
        if not self.is_needed:
            return {}
        now = self._look(state, skip_saved)
        return {name: value for name, value in now.items() if self._at_first.get(name) != value}

    def _look(self, state: State, skip_saved: bool = True) -> dict[str, str]:
        # Walking waits for a learner thread, so that the attributes hold still. Our own learners touch none of them.
        own_state = {} if self._is_variant else state["agent"]
        saved = [leaf for _, leaf in walk([own_state, self._agent.policy.variables])]
        # Restoring replaces a JAX array, which leaves any other name for it behind.
        skipped = {id(leaf) for leaf in saved if skip_saved and not _is_immutable(leaf)}
        return attributes_of(self._agent, "self", skipped)


def _is_immutable(leaf: object) -> bool:
    backend = lookup.of_tensor(leaf)
    return backend is not None and backend.is_immutable


def lost(changed: Mapping[str, str], restored: Agent) -> dict[str, tuple[str, str]]:
    """By key, what an attribute was at the save, and what it is in the restored agent."""
    now = attributes_of(restored, "self") if changed else {}
    found: dict[str, tuple[str, str]] = {}
    for name, then in changed.items():
        if now.get(name) != then:
            attribute = re.split(r"[\[)]", name.partition("self.")[2])[0]
            found.setdefault(PREFIX + attribute, (f"{name} was {then}", now.get(name, "missing")))
    return found
