"""Replays a trace through the real index, router and eviction, with a timing model as the model."""
