# The semi-supervised hyperparameters of the default recipe.
recipe: auto
search:
  teacher.ema: {low: 0.8, high: 0.999}  # sampled uniformly in log(1 - α)
  teacher.confidence_decay: {low: 1, high: 100, log: true}
  pseudo_labels.threshold: {low: 0.5, high: 0.99}
  pseudo_labels.rounds: {low: 1, high: 3}
