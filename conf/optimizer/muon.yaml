name: muon
lr: 1.5e-3
muon_scale: 1.5
betas: [0.9, 0.98]
