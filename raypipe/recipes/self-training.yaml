# A teacher is trained on the labelled images. In each round it generates pseudo-labels for the unlabelled images,
# and a student is trained on both sets and then fine-tuned on the labelled one.
stages:
  - {name: teacher, method: supervised}
round:
  - {name: pseudo-labels, method: label-pool, share: 0.25}
  - {name: student, method: pseudo-labels, share: 0.6, rate: 0.7}
  - {name: fine-tune, method: supervised, share: 0.15, rate: 0.2}
