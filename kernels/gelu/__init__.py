"""GELU, fused with the bias before it."""
