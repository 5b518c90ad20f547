"""TensorFlow, in which the shipped agents are written."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from runner.backends import nvidia
from runner.backends.base import Backend, GlobalGenerator, Setup
from runner.backends.tensorflow import compilation, loading
from runner.system import machine


class TensorFlow(Backend):
    name = "tensorflow"
    packages = ("tensorflow",)
    environment_variables = ("DNNL_MAX_CPU_ISA", "XLA_FLAGS", "TF_XLA_FLAGS")
    gpu_variables = loading.GPU_VARIABLES

    def configure(self, setup: Setup) -> None:
        logging.set_verbosity(logging.ERROR)
        gpus = [] if setup.device == "cpu" else tf.config.list_physical_devices("GPU")[:1]
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
        tf.config.threading.set_intra_op_parallelism_threads(setup.intra_op_threads)
        # Which thread runs an op changes no bit, so this pool may follow the machine.
        tf.config.threading.set_inter_op_parallelism_threads(1 if setup.debug else machine.cores())
        tf.config.experimental.enable_op_determinism()
        # Graph rewriting gains these networks nothing, and its fusion pass breaks on noisy layers.
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
        tf.config.experimental.enable_tensor_float_32_execution(setup.tensor_float_32)
        compilation.may_use_xla = not setup.portable
        if setup.debug:
            tf.config.run_functions_eagerly(True)
            tf.debugging.enable_check_numerics()

    def start(self, setup: Setup) -> str:
        nvidia.require_own_libraries(setup, "TensorFlow", cuda="12")
        if gpus := tf.config.get_visible_devices("GPU"):
            return f"gpu ({tf.config.experimental.get_device_details(gpus[0]).get('device_name', 'unnamed')})"
        nvidia.explain_missing_gpu(setup, "TensorFlow", loading.remedy_for_missing_gpu)
        return "cpu"

    def settings(self) -> dict[str, str]:
        return super().settings() | (loading.gpu_versions() if tf.config.get_visible_devices("GPU") else {})

    def switches(self) -> dict[str, Any]:
        return {
            "tf_tensor_float_32": tf.config.experimental.tensor_float_32_execution_enabled(),
            "tf_jit": tf.config.optimizer.get_jit(),
            "tf_graph_options": tf.config.optimizer.get_experimental_options(),
        }

    @contextlib.contextmanager
    def as_guest(self, tensor_float_32: bool) -> Iterator[None]:
        for gpu in tf.config.get_visible_devices("GPU"):
            with contextlib.suppress(RuntimeError, ValueError):  # The caller has used or set up the card already.
                tf.config.experimental.set_memory_growth(gpu, True)
        theirs = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(tensor_float_32)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(theirs)

    def global_generators(self) -> dict[str, GlobalGenerator]:
        # Imported late, since this module loads in the middle of Keras's own import if that comes first.
        from runner.backends import keras

        try:
            generator = tf.random.get_global_generator()
        except RuntimeError:  # Under determinism, it makes none by itself.
            tf.random.set_global_generator(generator := tf.random.Generator.from_seed(0))

        def reinstated() -> tf.random.Generator:
            """An agent that is built for a trial may put another in its place."""
            tf.random.set_global_generator(generator)
            return generator

        own = GlobalGenerator(
            lambda seed: reinstated().reset_from_seed(seed),
            generator.state.numpy,
            lambda state: reinstated().reset(state),
        )
        # TensorFlow has loaded Keras, whose layers an agent may well use.
        return {"tensorflow": own} | ({"keras": keras.GLOBAL_GENERATOR} if keras.is_on_tensorflow() else {})

    def is_tensor_class(self, cls: type) -> bool:
        return issubclass(cls, tf.Variable | tf.Tensor)

    def is_weight(self, value: Any) -> bool:
        """Keras's variables too. Anything else would be traced as a constant."""
        return isinstance(value, tf.Variable) or isinstance(getattr(value, "value", None), tf.Variable)

    def copy(self, tensor: Any) -> Any:
        """This is cheap, as TensorFlow copies a variable only when it is next written to."""
        return tensor.read_value() if isinstance(tensor, tf.Variable) else tensor

    def assign(self, variable: Any, array: np.ndarray) -> None:
        variable.assign(array)

    def can_assign(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Variable)

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, tf.Variable)

    def own_form_of(self, tensor: Any) -> str:
        return ("trainable" if tensor.trainable else "variable") if isinstance(tensor, tf.Variable) else "tensor"

    def make(self, array: np.ndarray, form: str) -> Any:
        return tf.constant(array) if form == "tensor" else tf.Variable(array, trainable=form == "trainable")

    def is_machinery(self, cls: type) -> bool:
        return cls.__module__.startswith("tensorflow.")

    def looks_inside(self, cls: type) -> bool:
        return issubclass(cls, tf.Module | tf.random.Generator | tf.train.Checkpoint) or _is_tracking_wrapper(cls)

    def contents_of(self, value: Any) -> tuple[dict[str, Any], list[Any] | None]:
        if self.is_tensor(value):
            return {}, None
        if _is_tracking_wrapper(type(value)):
            return {"items": self.unwrapped(value)}, None
        return {name: each for name, each in vars(value).items() if not name.startswith("_self_")}, None

    def unwrapped(self, value: Any) -> Any:
        if not _is_tracking_wrapper(type(value)):
            return value
        return value._storage if hasattr(type(value), "append") else value.__wrapped__

    def compile(self, policy: Callable[..., Any]) -> Callable[..., tuple]:
        return compilation.compiled(lambda *inputs: policy(*inputs)[:])


def _is_tracking_wrapper(cls: type) -> bool:
    """A module puts these around the lists, dictionaries and tuples that it is given."""
    return cls.__module__ == "tensorflow.python.trackable.data_structures"
