"""Agents in NumPy, Keras, PyTorch and JAX."""
