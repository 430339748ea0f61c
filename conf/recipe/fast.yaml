# @package _global_
# For small models and short runs: see docs/learning.md.
defaults:
  - override /optimizer: muon

model:
  dropout: 0
  position_waves: true
steps: 20000
batch_size: 32
warmup: 0.05
decay_share: 0.3
mask_rate: 0.25
short_rows:
  first: 8
  hold: 0.2
  until: 0.6
phase2:
  steps: 2000
  batch_size: 8
  lr_share: 0.25
  warmup: 0.1
checkpoint:
  every: 1000
validation:
  every: 250
