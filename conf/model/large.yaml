layers: 24
hidden: 1024
heads: 16
intermediate: 4096
