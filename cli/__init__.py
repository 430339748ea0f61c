"""The `bertforge` command. The only code that knows Hydra."""
