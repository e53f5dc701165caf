# The confidence filter of the default recipe's pseudo-labels, and how often they are regenerated.
recipe: auto
search:
  pseudo_labels.threshold: {low: 0.5, high: 0.99}
  pseudo_labels.keep_at_least: {low: 0.2, high: 0.9}
  pseudo_labels.rounds: {low: 1, high: 4}
