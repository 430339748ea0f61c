name: lamb
lr: 6.0e-3
