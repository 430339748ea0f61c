# @package _global_
# For short runs: see docs/guides/pretraining.md.
defaults:
  - override /optimizer: muon

# These keys' values are for a width of up to 256. train/width_rule.py works out a wider model's from them.
by_size: [optimizer.lr, batch_size, phase2.batch_size, mask_rate_end]
model:
  dropout: 0
  neighbour_start: true
steps: 20000
batch_size: 32
warmup: 0.02
decay_share: 0.5
mask_rate: 0.35
phase2:
  steps: 2000
  share: 0.09
  batch_size: 8
  lr_share: 0.25
  warmup: 0.1
checkpoint:
  every: 1000
validation:
  every: 250
