"""What the fork server imports. It starts no thread, so that it is safe to fork."""

import gc
import importlib
import logging

import torch

from bertforge.cli.commands import COMMANDS, module_of
from bertforge.train.distributed.engine import import_deepspeed

gc.disable()
logging.getLogger().addHandler(logging.NullHandler())  # as the command does, before Beam is imported
for module in ("bertforge.cli.dispatch", "wandb", *map(module_of, COMMANDS)):
    importlib.import_module(module)
import_deepspeed(torch.device("cpu"))
gc.freeze()  # or each fork's collector would copy every page
gc.enable()
