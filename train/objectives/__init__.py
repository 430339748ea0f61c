"""What the trainer teaches: batches, losses and validation. One objective a file."""
