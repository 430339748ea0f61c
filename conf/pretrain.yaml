# The keys and their types are in train/settings.py. The command fills in the groups that the user leaves out.
defaults:
  - schema_pretrain
  - _self_
  - model: null
  - optimizer: lamb
  - recipe: null
