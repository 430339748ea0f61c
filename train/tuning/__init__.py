"""Timing kernels and micro-batch sizes on the user's own devices, before step 1."""
