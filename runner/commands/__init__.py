"""One module for each command, with `add_flags(parser)` and `run(flags)`.

A command that trains sets `TRAINS`, and has `run(flags, stop)`. Each imports what is slow to load only when it
runs, so that --help answers at once. Those that only read take no lock, and so work on a live run. One that sets
`READS` takes a mirror as its PATH, and lists there the files beside the checkpoints that it needs.
"""
