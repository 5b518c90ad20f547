"""Runs DQN's gradient steps on a second thread, while the main one acts.

Three networks keep the threads apart. The learner's thread alone trains the online network, and the main thread acts
with a copy of it. The target network is the learner's too, except for images on a CPU, where the main thread has time
to spare. The threads meet between rounds, at steps that follow from the config, so the speed of either changes no bit.
"""

import numpy as np

from agents import device_plan
from agents.dqn.heads import Categorical, Head
from agents.dqn.learner import QLearner
from agents.dqn.numpy_acting import NumpyFunction
from agents.dqn.policy import QPolicy
from agents.dqn.support_watch import SupportWatch
from runner import Overlap, State, Transitions, compiled, nest, tensor_seed


class Pipeline:
    """With `lags`, a round's result takes effect when the next round starts. Without it, at once."""

    def __init__(self, policy: QPolicy, learner: QLearner, head: Head, *, lags: bool) -> None:
        self._acting, self._learner, self._lags = policy.network, learner, lags
        self._greedy = NumpyFunction(policy.noisy_greedy)
        self._copy_to_acting = compiled(lambda: policy.network.copy_from(learner.online), xla=False)
        self._copy_to_target = compiled(lambda: learner.target.copy_from(policy.network), xla=False)
        self._support_watch = SupportWatch(head) if isinstance(head, Categorical) else None
        self._round = Overlap()
        self._is_fused = device_plan.is_for_gpu() or not learner.online.torso.is_convolutional

    def greedy_actions(self, observation: nest.Nest, mask: np.ndarray, seed: np.ndarray) -> np.ndarray:
        return self._greedy(observation, mask, seed)

    def update(
        self, ids: np.ndarray, batches: Transitions, learning_rate: float, rng: np.random.Generator
    ) -> State | None:
        """One round: a gradient step for each batch.

        Returns the `ids`, `errors`, `loss` and `q_value` of the round that takes effect now. With the lag that is the
        one before, and so None at first.
        """
        target_seed, seed = tensor_seed(rng), tensor_seed(rng)
        # The targets need nothing of the last round, so they can be computed while that is still running.
        early = None if self._is_fused else self._learner.target_outputs(batches, target_seed)

        def train() -> State:
            if early is None:
                targets, result = self._learner.target_and_update(batches, target_seed, seed, learning_rate)
            else:
                targets, result = early, self._learner.update(batches, early, seed, learning_rate)
            if self._support_watch:
                self._support_watch.look(batches, targets)
            return {"ids": ids, **result}

        finished = self._round.collect()
        if not self._lags:
            finished = train()
        self._copy_to_acting()
        self._greedy.forget_variables()
        if self._lags:
            self._round.start(train)
        return finished

    def copy_to_target(self) -> None:
        """From the acting network, which has the newest weights that have taken effect."""
        if self._is_fused:
            self._round.when_done(self._copy_to_target)  # The round still reads the target network.
        else:
            self._copy_to_target()

    def adopt_acting_weights(self) -> None:
        self._greedy.forget_variables()
        self._learner.online.copy_from(self._acting)
        self.copy_to_target()

    def get_state(self) -> State:
        """A save does not wait for the round, and holds what the round leaves."""
        return {
            "round": self._round.when_done(self._round.get_state),
            "learner": self._round.when_done(self._learner.get_state),
        }

    def set_state(self, state: State) -> None:
        self._greedy.forget_variables()
        self._round.set_state(state["round"])
        self._learner.set_state(state["learner"])
