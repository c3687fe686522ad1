"""Runs a draft model or a draft head on one rank, beside the served model."""
