"""Choosing a device and kernels, and checking them there."""
