"""Routing policies on real groups, and the simulator's prediction of the same runs."""
