"""Probes: while a model is pretrained, a copy of it is fine-tuned on a small labelled set and scored."""
