layers: 2
hidden: 128
heads: 2
intermediate: 512
