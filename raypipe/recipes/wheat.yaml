# Two-stage self-training of SegFormer, from "Pseudo-Label Refinement for Robust Wheat Head Segmentation via Two-Stage
# Hybrid Training". The MiT weights are for non-commercial use; any timm encoder can replace them.
stages:
  - {name: teacher, method: supervised, epochs: 200}
round:
  - {name: pseudo-labels, method: label-pool, share: 0.15}
  - {name: student, method: pool-only, start: fresh, epochs: 40, share: 0.55}
  - {name: fine-tune, method: supervised, epochs: 25, share: 0.3, scale: 2, crop: 2, batch: 0.125, rate: 0.1667}
full_schedule:
  train.crop: 512
  train.batch: 8
  train.unlabeled_batch: 8
  train.learning_rate: 6.0e-5
  train.encoder_rate: 6.0e-5
  pseudo_labels.rounds: 2
data: {scale: 1, normalisation: imagenet}
model: {architecture: segformer, encoder: mit-b4}
train: {minutes: null, frozen_encoder: 0, refit: false}
augment: {tilt: 30, zoom: 1.2, contrast: 0.26, brightness: 0.6, cast: 0, hue: 20, saturation: 0.3, degrade: 0, rare_classes: 0}
teacher: {confidence_decay: 0}
pseudo_labels: {share: 0.65}
