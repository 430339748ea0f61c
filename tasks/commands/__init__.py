"""`evaluate`, `predict`, `embed` and `fill-mask`."""
