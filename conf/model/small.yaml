layers: 4
hidden: 512
heads: 8
intermediate: 2048
