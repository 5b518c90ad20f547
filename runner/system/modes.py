"""How this process runs networks. Set once, before an agent is built."""

# Everything runs eagerly, on the main thread, and stops at the first op that gives a NaN or an infinity.
is_debugging = False
# XLA compiles for the processor at hand, so portable numerics do without it.
may_use_xla = True
