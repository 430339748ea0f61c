"""Ranks, how they start and stop, and the DeepSpeed engine that they share."""
