# @package _global_
# Warner et al., for Base: short rows, long rows, then the decay. docs/guides/modernbert.md says where ours differs.
defaults:
  - override /optimizer: stableadamw

tokens: 2.019e+12
batch_size: 4608
warmup: 0.01
schedule: one_minus_sqrt
decay_in: last_phase
decay_share: 0.16666666666666666 # 50 of phase 2's 300 billion tokens
clip_norm: 0 # the optimizer clips its updates instead
mask_rate: 0.3
model:
  dropout: 0
  short_theta: 10000 # phase 2 has the model's own 160,000
phase2: # it has no steps and no batch size of its own, and so shrinks with phase 1
  share: 0.1486
  lr_share: 0.375 # 3e-4 after 8e-4
  warmup: 0
checkpoint:
  every: 1000
validation:
  every: 1000
