"""Hydra config groups. Hydra finds them only in a regular package."""
