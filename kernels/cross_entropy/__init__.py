"""The loss over the vocabulary."""
