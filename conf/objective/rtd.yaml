# @package _global_
# ELECTRA's: tell which tokens a small generator has replaced.
objective:
  name: rtd
mask_rate: 0.15
mask_rate_end: null
