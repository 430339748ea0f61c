"""Self-attention over ragged sequences."""
