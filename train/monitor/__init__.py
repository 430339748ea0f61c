"""Watching a run: metrics, W&B, speed, health and the report's page."""
