"""Many runs: sweeps, here or on Slurm, and the state of a tree of runs."""
