layers: 4
hidden: 256
heads: 4
intermediate: 1024
