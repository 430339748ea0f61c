"""Raw text to Arrow shards. Only the job modules import Beam; nothing imports torch."""
