# The two settings of Mean Teacher with rotational uncertainty, on the paper's network.
recipe: rucs
search:
  teacher.ema: {low: 0.9, high: 0.999}  # sampled uniformly in log(1 - α)
  teacher.confidence_decay: {low: 1, high: 100, log: true}
