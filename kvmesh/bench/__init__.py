"""Drives any OpenAI-compatible server with a workload or a trace, and reports what it measured."""
