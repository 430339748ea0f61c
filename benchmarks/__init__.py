"""Measurements, each beside its peer. Run from the checkout; docs/results.md has the commands."""
