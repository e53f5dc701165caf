# UniMatch V2 (Yang et al.), after a supervised stage, which is the baseline for model selection.
stages:
  - {name: teacher, method: supervised, share: 0.3}
  - {name: unimatch, method: unimatch, share: 0.7}
pseudo_labels: {threshold: 0.95}
