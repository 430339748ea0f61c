name: adamw
lr: 1.0e-4
