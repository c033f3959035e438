"""Tools around training: plans, sweeps, reports, scaling laws, and checking a machine."""
