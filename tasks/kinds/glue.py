"""The nine GLUE tasks: their folders, labels and official metrics."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GlueTask:
    folder: str
    labels: tuple[str, ...]  # a file gives either the name or its index; none for regression
    metrics: tuple[str, ...]
    is_paired: bool = True
    bare_columns: tuple[str, ...] = ()  # in a file with no header: the texts, then the label


_ENTAILMENT = ("entailment", "not_entailment")
GLUE = {
    "cola": GlueTask("CoLA", ("unacceptable", "acceptable"), ("matthews", "accuracy"), False, ("4", "2")),
    "sst2": GlueTask("SST-2", ("negative", "positive"), ("accuracy",), False),
    "mrpc": GlueTask("MRPC", ("not_equivalent", "equivalent"), ("f1", "accuracy"), True, ("4", "5", "1")),
    "stsb": GlueTask("STS-B", (), ("pearson", "spearman")),
    "qqp": GlueTask("QQP", ("not_duplicate", "duplicate"), ("f1", "accuracy"), True, ("4", "5", "6")),
    "mnli": GlueTask("MNLI", ("entailment", "neutral", "contradiction"), ("accuracy",)),
    "qnli": GlueTask("QNLI", _ENTAILMENT, ("accuracy",)),
    "rte": GlueTask("RTE", _ENTAILMENT, ("accuracy",)),
    "wnli": GlueTask("WNLI", _ENTAILMENT[::-1], ("accuracy",)),
}
