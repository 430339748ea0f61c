"""`vocab`, `preprocess` and `inspect`."""
