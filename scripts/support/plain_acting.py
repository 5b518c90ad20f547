"""Importing this makes the Q-learners act through TensorFlow, and not in NumPy."""

from unittest import mock

from agents.dqn import numpy_acting

mock.patch.object(numpy_acting._Program, "__init__", side_effect=numpy_acting._UnsuitedError).start()
