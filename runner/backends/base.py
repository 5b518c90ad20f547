"""What the runner asks of a numeric framework, and the types of number that pass between the two.

The defaults of `Backend` are the answers for plain NumPy.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from runner.system import nest
from runner.system.errors import require

# The modules that compute by themselves. Keras computes through one of them.
ENGINES = ("tensorflow", "torch", "jax")

# The types of array that can be saved: NumPy's name for each, and that of the safetensors format.
SAFETENSORS_NAMES = {"bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64"} | {
    f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
NUMPY_NAMES = {theirs: ours for ours, theirs in SAFETENSORS_NAMES.items()}


@dataclasses.dataclass(frozen=True)
class Setup:
    """How this process computes: the run's `Numerics` and seed, --device and --debug."""

    device: str
    seed: int = 0
    debug: bool = False
    intra_op_threads: int = 1
    onednn: bool = True
    tensor_float_32: bool = False
    portable: bool = False


class GlobalGenerator(NamedTuple):
    """A framework's global random generator. `is_quick` if its state can be swapped at every step.

    `swap_device` is given if draws go to this generator only while the CPU, or None, is the default device. It sets
    that, and returns the one before.
    """

    seed: Callable[[int], object]
    get_state: Callable[[], np.ndarray]
    set_state: Callable[[np.ndarray], object]
    is_quick: bool = False
    swap_device: Callable[[Any], Any] | None = None


class Access(NamedTuple):
    """How to get and set the state of an object that hides it. `make` gives a new one from its class and that state."""

    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]
    make: Callable[[Any, Any], Any] | None = None
    is_random: bool = False


class Backend:
    """One framework, as the runner sees it.

    Attributes:
        packages: Their versions go into the fingerprint.
        environment_variables: Those that can change its rounding, and so go into the fingerprint too.
        gpu_variables: The same, for a run on a GPU.
        output_axis: The axis of a dense layer's weights that has one entry for each output.
        is_immutable: Its tensors cannot be changed in place, so restoring replaces them.
        configured: Its `switches` as `configure` left them.
    """

    name = "numpy"
    packages: tuple[str, ...] = ()
    environment_variables: tuple[str, ...] = ()
    gpu_variables: tuple[str, ...] = ()
    output_axis = -1
    is_immutable = False
    configured: Mapping[str, Any] = {}

    # Starting.

    def configure(self, setup: Setup) -> None:
        """Makes the framework deterministic. Called as soon as it is imported, by the agent or by anything else."""

    def seed(self, seed: int) -> None:
        """Seeds the generator that would otherwise begin differently in each process."""

    def start(self, setup: Setup) -> str:
        """Called for the agent's backend alone, before the agent is built. Returns the device in words."""
        require(
            setup.device != "gpu",
            "--device gpu: this agent's backend is NumPy, which has no GPU. Leave out --device, or pass --device cpu.",
        )
        if setup.debug:
            np.seterr(invalid="raise")
        return "cpu"

    def join(self) -> str:
        """In place of `configure` and `start`, for code that has set the framework up itself. Returns the device."""
        return "cpu"

    def settings(self) -> dict[str, str]:
        """For the fingerprint: what can change results beside the packages and the environment variables."""
        return {name: str(value) for name, value in self.switches().items() if value != self.configured.get(name)}

    def cache_folder(self) -> str | None:
        """Where it keeps what it has compiled, which is none of the user's data."""
        return None

    def switches(self) -> dict[str, Any]:
        """What the user's code can set to change results. Those that it has changed are among the `settings`."""
        return {}

    def as_guest(self, tensor_float_32: bool) -> contextlib.AbstractContextManager[None]:
        """For building and calling a policy in someone else's process, where `configure` must not be used."""
        return contextlib.nullcontext()

    def global_generators(self) -> dict[str, GlobalGenerator]:
        """By the name under which each is saved. The runner itself looks after those of `random` and NumPy."""
        return {}

    # Saving and restoring.

    def is_tensor_class(self, cls: type) -> bool:
        return False

    def is_tensor(self, value: Any) -> bool:
        return self.is_tensor_class(type(value))

    def is_weight(self, value: Any) -> bool:
        """Whether it may be among a policy's variables."""
        return self.is_tensor(value) or (isinstance(value, np.ndarray) and value.flags.writeable)

    def copy(self, tensor: Any) -> Any:
        """Its values, which `np.asarray` can read and training cannot alter. Raises TypeError if it has none."""
        return np.array(tensor)

    def form_of(self, tensor: Any) -> str:
        """What `restore` needs to know beside the values. It begins with `name`; "" gives a NumPy array back."""
        return ""

    def restore(self, array: np.ndarray, form: str, like: Any) -> Any:
        """A new tensor. `like` is whatever a newly built agent holds in its place."""
        return array

    def assign(self, variable: Any, array: np.ndarray) -> None:
        np.copyto(variable, array)

    def children_of(self, node: Any) -> dict[Any, Any] | None:
        """The parts of one of the framework's own containers, or None for anything else."""
        return None

    def with_children(self, node: Any, children: Mapping[Any, Any]) -> Any:
        """The inverse of `children_of`: a container like `node` that holds these."""
        return dict(children)

    # For the walk, which finds state by itself.

    def can_assign(self, tensor: Any) -> bool:
        return not self.is_immutable

    def is_parameter(self, tensor: Any) -> bool:
        """Whether it is a network's weight, whose first value depends on the device that drew it."""
        return False

    def memory_of(self, tensor: Any) -> Hashable:
        return id(tensor)

    def has_graph(self, tensor: Any) -> bool:
        """Whether gradients flow through it, which they do not through a restored copy."""
        return False

    def on_gradient(self, tensor: Any, call: Callable[[], object]) -> None:
        """Calls it when a gradient reaches this tensor, which has a graph or has lost one in a restore."""
        raise NotImplementedError

    def own_form_of(self, tensor: Any) -> str:
        """What `make` needs to know beside the values."""
        return self.form_of(tensor)

    def make(self, array: np.ndarray, form: str) -> Any:
        """A tensor or a variable of the very kind that was saved."""
        return self.restore(array, form, None)

    def access_to(self, cls: type) -> Access | None:
        return None

    def is_machinery(self, cls: type) -> bool:
        """Whether its objects hold only graphs, caches and the like, which are never the same twice."""
        return False

    def looks_inside(self, cls: type) -> bool:
        """Whether the next three methods handle its objects, as they do tensors. Others are plain Python objects."""
        return False

    def contents_of(self, value: Any) -> tuple[dict[str, Any], list[Any] | None]:
        """Its attributes and its items."""
        return {}, None

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        setattr(owner, name, value)

    def set_items(self, owner: Any, items: list[Any]) -> None:
        owner[:] = items

    def unwrapped(self, value: Any) -> Any:
        """A plain list, tuple or dictionary for one that the framework has wrapped. It wraps it again by itself."""
        return value

    def is_restored_last(self, value: Any) -> bool:
        return False

    # Playing.

    def compile(self, policy: Callable[..., Any]) -> Callable[..., tuple]:
        """The policy as a function from NumPy arrays to its action, carry and diagnostics as NumPy arrays."""

        def decide(observation: nest.Nest, mask: np.ndarray, carry: nest.Nest, seed: np.ndarray) -> tuple:
            inputs = (nest.map_leaves(self.to_tensor, each) for each in (observation, mask, carry))
            action, carry, diagnostics = policy(*inputs, self.to_seed(seed))
            return tuple(nest.map_leaves(self.to_array, each) for each in (action, carry, dict(diagnostics)))

        return decide

    def to_tensor(self, array: np.ndarray) -> Any:
        return array

    def to_tensor_beside(self, other: Any, array: np.ndarray) -> Any:
        """On the device of the `other` tensor."""
        return self.to_tensor(array)

    def to_seed(self, seed: np.ndarray) -> Any:
        """From two int32 to what the framework's random functions take."""
        return np.random.default_rng(seed)

    def to_array(self, value: Any) -> np.ndarray:
        return np.array(value)


def refuse_portable(setup: Setup, framework: str) -> None:
    require(
        not setup.portable,
        f"Numerics.portable cannot make {framework} use the same kernels on every processor. Leave it out: "
        "a resume on another processor then goes on, and says that its bits may differ.",
    )


@functools.cache
def name_of_dtype(dtype: np.dtype) -> str:
    """NumPy works it out anew each time, which takes longer than copying a small array."""
    return dtype.name


@functools.cache
def dtype_named(name: str) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    # NumPy has no such type of its own, and this import takes most of a second.
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)
