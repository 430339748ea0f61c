"""The flat batch, the encoder, its heads, and conversion to and from Hugging Face."""
