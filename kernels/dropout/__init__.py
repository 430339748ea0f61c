"""Dropout masks that a kernel can draw again in its backward pass."""
