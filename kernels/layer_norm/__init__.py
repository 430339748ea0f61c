"""LayerNorm, fused with the bias, dropout and residual before it."""
