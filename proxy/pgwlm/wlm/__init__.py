"""Workload management: which statements run, which wait, and which are stopped. No I/O."""
