"""The TensorFlow backend, and `runner.compiled`."""
