"""Preprocessing as Beam transforms, for a pipeline of your own. Imports neither torch nor Hydra."""

from bertforge.files.errors import UserError
from bertforge.preprocessing.pipeline.documents import Document, DroppedDocument, FilterDocuments, ReadDocuments
from bertforge.preprocessing.pipeline.transforms import (
    FindNearDuplicates,
    Gather,
    Preprocess,
    Publish,
    Scatter,
    ShardJob,
    Tokenize,
)

__all__ = [
    "Document",
    "DroppedDocument",
    "FilterDocuments",
    "FindNearDuplicates",
    "Gather",
    "Preprocess",
    "Publish",
    "ReadDocuments",
    "Scatter",
    "ShardJob",
    "Tokenize",
    "UserError",
]
