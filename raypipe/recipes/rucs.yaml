# Mean Teacher with rotational uncertainty on BE-UNet: Liu et al. 2026, doi:10.32604/cmc.2026.074681
stages:
  - {name: rucs, method: rucs}
data: {scale: 1}
model: {architecture: be-unet}
train:
  steps: 30000
  crop: 256
  batch: 2
  unlabeled_batch: 2
  optimizer: sgd
  learning_rate: 0.001
  weight_decay: 0.0001
  warmup: 0
  ema: 0.99
  refit: false
augment: {tilt: 0, zoom: 1, photometric: 0, rare_classes: 0}
teacher: {ema: 0.99}
