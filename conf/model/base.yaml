layers: 12
hidden: 768
heads: 12
intermediate: 3072
