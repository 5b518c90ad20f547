"""Lets the processes that the harness forks share what XLA has compiled, which is most of a short run's time.

XLA looks a program up by its whole content. A cold process shares nothing, so it shows that compiling repeats too.
"""

import collections
import os
from unittest import mock

_FOLDER = os.environ["RUNNER_TEST_COMPILED"]

os.environ |= {"JAX_COMPILATION_CACHE_DIR": _FOLDER, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}

# The variable is set only while it is read, since a run would put it into its fingerprint.
with mock.patch.dict(os.environ, TF_XLA_FLAGS=f"--tf_xla_persistent_cache_directory={_FOLDER}"):
    from tensorflow.python.client import pywrap_tf_session
    from tensorflow.python.eager.polymorphic_function import concrete_function
    from tensorflow.python.ops import control_flow_util_v2

    pywrap_tf_session.TF_GetXlaConstantFoldingDisabled()

_uses = collections.Counter()


def _numbered(name):
    _uses[name] += 1
    return f"{name}_{_uses[name]}".replace("/", "_")


# Names are part of the content. TensorFlow numbers them by a count of all tensors, which differs in a resume.
concrete_function._inference_name = lambda name: _numbered(f"__inference_{name}")
control_flow_util_v2.unique_fn_name = lambda scope, name: _numbered(scope + name)
control_flow_util_v2.unique_grad_fn_name = lambda name: _numbered(f"{name}_grad")
