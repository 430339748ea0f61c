name: muon
lr: 2.0e-3
betas: [0.9, 0.98]
