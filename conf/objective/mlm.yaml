# BERT's: predict the masked tokens, and the pair label if the shards have one.
name: mlm
