# For weights that are already trained.
name: adamw
lr: 5.0e-5
