"""Kernel back ends behind one interface. `worker.kernels.select` picks one."""
