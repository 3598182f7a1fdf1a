optimizer: {name: AdamW, lr: 5e-3, betas: [0.9, 0.95], weight_decay: 0.1}
schedule: {name: warmup_cosine_decay, warmup_epochs: 1}
clip: {mode: norm, value: 1.0}
sam: {rho: 0.05}
no_decay: ["*.bias", "*norm*"]
groups:
  head: {match: "head.*", lr: {times: 2}}
