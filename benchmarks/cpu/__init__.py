"""The parts of the two CPU benchmarks, cpu_transformers.py and cpu_openvino.py."""
