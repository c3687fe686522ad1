"""Moves blocks between the device, host memory, the disk and other groups, beside the steps."""
