"""Measurements, each beside its peer. Run from the checkout; docs/performance.md has the commands."""
