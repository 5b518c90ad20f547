"""Synchronous advantage actor-critic: ACKTR with K-FAC, A2C with a first-order optimizer."""
