"""What speculative decoding gains and costs on a CPU. Run it with `python -m`."""
