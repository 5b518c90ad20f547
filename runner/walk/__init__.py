"""Finds, saves and puts back whatever has changed in some Python objects since they were built. It uses no pickle.

A `Baseline` notes all that can be reached from its roots. `changes` compares the objects with it, and `put_back` makes
the same changes to newly built ones in another process. Any object can be a root.
"""
