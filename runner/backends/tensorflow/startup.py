"""Starts TensorFlow, deterministic and on the chosen device."""

import gc
import os
import platform
import tempfile

from runner.config.settings import Numerics
from runner.system import machine, modes, portable
from runner.system.console import diverted_stderr
from runner.system.errors import UsageError, pip_install


def start_tensorflow(choice: str, numerics: Numerics) -> str:
    """Must run before anything else imports TensorFlow. Returns the device in words."""
    if numerics.portable:
        portable.pin(choice)
        choice, modes.may_use_xla = "cpu", False
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(numerics.onednn and platform.system() == "Linux"))
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # While it loads, TensorFlow ignores every log setting and reports a missing GPU as an error.
    with tempfile.TemporaryFile() as native_log, diverted_stderr(native_log.fileno()):
        import tensorflow as tf
        from absl import logging

        logging.set_verbosity(logging.ERROR)
        gpus = [] if choice == "cpu" else tf.config.list_physical_devices("GPU")[:1]
        if choice == "gpu" and not gpus:
            native_log.seek(0)
            lines = native_log.read().decode(errors="replace").splitlines()
            reasons = "".join(f"\n  {line.partition('] ')[2]}" for line in lines if line.startswith("E0"))
            raise UsageError(
                f"--device gpu: TensorFlow finds no GPU.{reasons}\n"
                "Check the driver and CUDA_VISIBLE_DEVICES, install the CUDA libraries with "
                f"{pip_install(f'tensorflow[and-cuda]=={tf.__version__}')}, or pass --device cpu."
            )
        tf.config.set_visible_devices(gpus, "GPU")

    # Each full collection would walk all of TensorFlow's objects, and stall the loop.
    gc.freeze()
    tf.config.threading.set_intra_op_parallelism_threads(numerics.intra_op_threads)
    # Which thread runs an op changes no bit, so this pool may follow the machine.
    tf.config.threading.set_inter_op_parallelism_threads(1 if modes.is_debugging else machine.cores())
    tf.config.experimental.enable_op_determinism()
    # Graph rewriting gains these networks nothing, and its fusion pass breaks on noisy layers.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    tf.config.experimental.enable_tensor_float_32_execution(numerics.tensor_float_32)
    if modes.is_debugging:
        tf.config.run_functions_eagerly(True)
        tf.debugging.enable_check_numerics()
    if not gpus:
        return "cpu"
    tf.config.experimental.set_memory_growth(gpus[0], True)
    return f"gpu ({tf.config.experimental.get_device_details(gpus[0]).get('device_name', 'unnamed')})"
