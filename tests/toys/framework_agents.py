"""The toy agent, with leaves that cannot be restored, and with draws from a framework's global generator."""

import collections
import importlib

import gin
import gymnasium
import numpy as np
from toy_agent import LinearPolicy, Toy

import runner

ODD_LEAVES = {
    "deque": collections.deque(),
    "text": np.array(["a"]),
    "complex": np.zeros(1, complex),
    "masked": np.ma.zeros(1),
    "bytes key": {b"a": 2},
}


@gin.configurable
class Odd(Toy):
    def __init__(self, spec, seed, state=None, weight=None):
        super().__init__(spec, seed)
        self.odd = ODD_LEAVES.get(state)
        if weight is not None:
            self.policy.variables["odd"] = weight

    def get_state(self):
        return super().get_state() | {"odd": self.odd}


@gin.configurable
class Undeclared(Toy):
    backend = "tensorflow"


@gin.configurable
class Misspelt(Toy):
    backend = "torch"


@gin.configurable
class Masked(Toy):
    def __init__(self, spec, seed, nan_at=None):
        super().__init__(spec, seed)
        self.policy.variables["mask"], self.nan_at = np.array([0, -np.inf]), nan_at

    def learn(self):
        if self.steps == self.nan_at:
            self.policy.variables["mask"][0] = np.nan
        return super().learn()


@gin.configurable
class Entangled(Toy):
    """Its state has shared objects, a transposed array, and keys as observations give them."""

    def __init__(self, spec, seed, forgets=False, grows=False):
        super().__init__(spec, seed)
        self.noise, self.weights = self.rng, self.policy.variables["weights"]
        self.basis, self.visits, self.late = self.rng.normal(size=(4, 64)).T, {}, np.zeros(1)
        self.forgets, self.grows = forgets, grows

    def learn(self):
        self.weights *= 0.999
        key = (np.int32(self.steps % 3), "side")
        self.visits[key] = self.visits.get(key, 0) + self.noise.random()
        self.late += self.steps == 350
        if self.grows:
            self.policy.variables["late"] = self.late
        return super().learn() | {"is_transposed": self.basis.flags.f_contiguous}

    def get_state(self):
        return super().get_state() | {
            name: vars(self)[name] for name in ("noise", "weights", "basis", "visits", "late")
        }

    def set_state(self, state):
        super().set_state(state)
        vars(self).update({name: state[name] for name in ("noise", "weights", "basis", "visits")})
        self.late = self.late if self.forgets else state["late"]


class TupleCarry(LinearPolicy):
    def initial_carry(self, rows):
        return np.zeros(rows), np.zeros(rows)


@gin.configurable
class Recurrent(Toy):
    def __init__(self, spec, seed):
        super().__init__(spec, seed)
        self.policy = TupleCarry(self.policy.variables["weights"])


class CountingPolicy(LinearPolicy):
    def __call__(self, *inputs):
        self.variables["weights"] += 1
        return super().__call__(*inputs)


@gin.configurable
class Impure(Toy):
    def __init__(self, spec, seed):
        super().__init__(spec, seed)
        self.policy = CountingPolicy(self.policy.variables["weights"])


def draw(backend):
    if backend == "pytorch":
        return importlib.import_module("torch").rand(()).item()
    if backend == "keras":
        return float(importlib.import_module("keras").random.uniform(()))
    return float(importlib.import_module("tensorflow").random.get_global_generator().uniform(()))


class DrawingPolicy(LinearPolicy):
    def __init__(self, backend):
        self.variables, self.backend = {}, backend

    def __call__(self, observation, mask, carry, seed):
        return runner.Decision([int(draw(self.backend) < 0.5) for _ in mask], carry, {})


class Drawing(Toy):
    def __init__(self, spec, seed):
        super().__init__(spec, seed)
        self.policy, self.bias = DrawingPolicy(self.backend), draw(self.backend) / 10

    def act(self, step):
        return np.array([int(draw(self.backend) + self.bias < 0.5)])

    def learn(self):
        return {"drawn": draw(self.backend)}


@gin.configurable
class DrawingTensorFlow(Drawing):
    backend = "tensorflow"

    def __init__(self, spec, seed):
        random = importlib.import_module("tensorflow").random
        random.set_global_generator(random.Generator.from_seed(seed))
        super().__init__(spec, seed)

    def learn(self):
        return super().learn() | {"keras": draw("keras")}


@gin.configurable
class DrawingKeras(Drawing):
    backend = "keras"


@gin.configurable
class DrawingPyTorch(Drawing):
    backend = "pytorch"


@gin.configurable
class TorchNoise(gymnasium.RewardWrapper):
    def reward(self, reward):
        return draw("pytorch")


@gin.configurable
class TorchSettings(gymnasium.RewardWrapper):
    def reward(self, reward):
        torch = importlib.import_module("torch")
        return reward + torch.get_num_threads() + 10 * torch.are_deterministic_algorithms_enabled()


@gin.configurable
class Switching(DrawingPyTorch):
    def __init__(self, spec, seed):
        super().__init__(spec, seed)
        torch = importlib.import_module("torch")
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.conv.fp32_precision = True, "tf32"
