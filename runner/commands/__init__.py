"""The commands. The table in `main.py` names the module of each, which has `add_flags(parser)` and `run(flags)`.

No command imports another. What they share is in `flags.py` and `output.py`, or in the layers below.

A command that trains sets `TRAINS`, and has `run(flags, stop)`. Each imports what is slow to load only when it
runs, so that --help answers at once. Those that only read take no lock, and so work on a live run. One that sets
`READS` takes a mirror as its PATH, and lists there the files beside the checkpoints that it needs.
"""
