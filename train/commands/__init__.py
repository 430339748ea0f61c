"""The commands that train, and those about their runs: from settings to a plan, and on to the trainer."""
