"""The same rows and steps in `transformers` and plain PyTorch."""

import torch
from torch.nn.utils.rnn import pad_sequence


def padded_inputs(rows):
    def padded(lists, fill=0):
        return pad_sequence([torch.tensor(values) for values in lists], batch_first=True, padding_value=fill)

    rows = rows.to_pylist()
    places = [range(len(row["input_ids"])) for row in rows]
    targets = [dict(zip(row["masked_positions"], row["masked_ids"], strict=True)) for row in rows]
    return {
        "input_ids": padded(row["input_ids"] for row in rows),
        "attention_mask": padded([1] * len(own) for own in places),
        "token_type_ids": padded(
            [int(i >= row["b_start"]) for i in own] for row, own in zip(rows, places, strict=True)
        ),
        "labels": padded(([at.get(i, -100) for i in own] for at, own in zip(targets, places, strict=True)), -100),
        "next_sentence_label": torch.tensor([row["next_sentence_label"] for row in rows]),
    }


class Lamb(torch.optim.Optimizer):
    """You et al., Algorithm 2, on whole tensors. As in NVIDIA's recipe, tensors without decay take no trust ratio."""

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                t = state["t"] = state.get("t", 0) + 1
                m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * weight.grad
                v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * weight.grad**2
                update = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + 1e-6) + group["weight_decay"] * weight
                weight -= group["lr"] * (weight.norm() / update.norm() if group["weight_decay"] else 1) * update


def plain_training(model, optimizer_name, batches, rates):
    """Trains in place, and returns each step's loss and gradient norm."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = Lamb(groups, {}) if optimizer_name == "lamb" else torch.optim.AdamW(groups, eps=1e-6)
    losses, norms = [], []
    for rows, rate in zip(batches, rates, strict=True):
        loss = model(**padded_inputs(rows)).loss
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms
