"""The README of an exported model. It names no path of the machine that trained it."""

import os
import re
from typing import Any

from bertforge.model.config import BertConfig
from bertforge.model.huggingface import CLASSES
from bertforge.model.published import count_parameters

_PIPELINES = {"pretraining": "fill-mask", "tokens": "token-classification", "span": "question-answering"}


def model_card(config: BertConfig, lowercase: bool, state: dict[str, Any]) -> str:
    job, validation = state["job"], state["validation"]
    is_hub_name = job["init"] and re.fullmatch(r"[\w-]+/[\w.-]+", job["init"]) and not os.path.exists(job["init"])
    facts = {
        "Parameters": f"{count_parameters(config):,}",
        "Layers, width, heads": f"{config.layers}, {config.hidden}, {config.heads}",
        "Vocabulary": f"{config.vocab_size:,} pieces, {'uncased' if lowercase else 'cased'}",
        "Longest length trained": f"{state['longest_trained']} tokens, of {config.max_positions} positions",
        "Started from": f"`{job['init']}`" if is_hub_name else "a trained model" if job["init"] else "random weights",
        "Steps": f"{state['step']:,} of {state['last_step']:,}",
        "Tokens seen": f"{state['tokens']:,}",
        "Optimizer": f"{job['optimizer.name']}, peak rate {job['optimizer.lr']:g}, batches of {job['batch_size']:,}",
    }
    head = config.head
    pipeline, loader = _PIPELINES.get(head.kind, "text-classification"), CLASSES[head.kind]
    if head.outputs:
        facts |= {
            "Task": str(head.task),
            **{f"Dev {name}": f"{value:.2f}" for name, value in (validation or {}).items()},
        }
    elif validation:
        facts["Latest validation masked-LM loss"] = f"{validation['mlm_loss']:.3f}"
    table = "\n".join(f"| {name} | {value} |" for name, value in facts.items())
    return f"""---
library_name: transformers
pipeline_tag: {pipeline}
tags: [bert]
---

# A BERT {"fine-tuned" if head.outputs else "pretrained"} with Bertforge

| | |
|---|---|
{table}

Positions past the longest length trained hold no knowledge, so the tokenizer's `model_max_length` stops there.

```python
from transformers import AutoTokenizer, {loader}

tokenizer, model = AutoTokenizer.from_pretrained(folder), {loader}.from_pretrained(folder)
```

Before you publish it, describe the data and its licence here: Bertforge knows neither.
"""
