# MiniLM's: match the attention relations of the model that teacher= names.
name: distill
