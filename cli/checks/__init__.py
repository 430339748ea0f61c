"""What is wrong with keys that are each legal by themselves."""
