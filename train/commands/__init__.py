"""`pretrain`, `finetune`, `export`, `doctor`, `report` and `sync`: from settings to a plan, and on to the trainer."""
