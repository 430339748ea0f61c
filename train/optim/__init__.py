"""Optimizers that are exact under ZeRO, and the learning rate's schedule."""
