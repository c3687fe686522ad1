"""Speculative decoding on rank 0: what to draft for each sequence, and how much of it."""
