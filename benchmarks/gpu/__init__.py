"""The GPU checks and the GPU speed table, in one command: `python -m benchmarks.gpu`."""
