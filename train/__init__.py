"""Training: loader, optimizers, engine, checkpoints, tracking."""
