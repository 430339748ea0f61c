"""Matrix products in FP8, and the casts and scales that they need."""
