"""Networks for pretraining with a second model: a generator, or a teacher."""
