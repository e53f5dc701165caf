# The default: self-training without fine-tuning, which on few labels loses part of the gain from unlabelled images.
extends: self-training
round:
  - {name: pseudo-labels, method: label-pool, share: 0.27}
  - {name: student, method: pseudo-labels, share: 0.73, rate: 0.7}
