"""The study that compares the objectives: its jobs, their checks, and its table."""
