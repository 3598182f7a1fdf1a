optimizer: {name: AdamW, lr: 2e-3, weight_decay: 0.1}
schedule: {name: warmup_cosine_decay, warmup_epochs: 5}
clip: {mode: norm, value: 1.0}
no_decay: ["*bias", "*norm*"]
freeze: position
groups:
  head: {match: "head.*", lr: {times: 10}}
layer_decay: {decay: 0.6, embeddings: ["embed.*", position], blocks: 'blocks\.(\d+)\.'}
