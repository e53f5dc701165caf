"""The promotion check: a candidate must not regress from the best metrics of the current version and its ancestors."""

from raypipe.metrics.scores import ScoreSummary, find_regressed_classes

# Smaller regressions are within the noise of a small evaluation set. They are measured from the best value so far, so
# that they cannot accumulate.
MIOU_TOLERANCE = 0.005
OBJECT_F1_TOLERANCE = 0.05
MIN_OBJECT_COUNT = 50  # with fewer ground-truth objects, one or two of them dominate the object F1
# Keyed by "miou", "object_f1" and "class INDEX". The keys are stored in `registry.json`.
BaselineMetrics = dict[str, float]


def extract_promotion_metrics(scores: ScoreSummary | None) -> BaselineMetrics:
    """Return the metrics that the check compares. Classes are keyed by index, which a rename does not change."""
    if not scores:
        return {}
    metrics = {"miou": scores["miou"]}
    if "objects" in scores and scores["objects"]["true"] >= MIN_OBJECT_COUNT:
        metrics["object_f1"] = scores["object_f1"]
    for class_index, class_scores in enumerate(scores["classes"]):
        metrics[f"class {class_index}"] = class_scores["iou"]
    return metrics


def update_baseline(baseline: BaselineMetrics, scores: ScoreSummary | None) -> BaselineMetrics:
    """Return the maximum of each metric over `baseline` and `scores`."""
    metrics = extract_promotion_metrics(scores)
    return baseline | {key: max(value, baseline.get(key, 0)) for key, value in metrics.items()}


def find_regressions(scores: ScoreSummary, baseline: BaselineMetrics) -> list[str]:
    """Return a message for each metric that is below the baseline by more than its tolerance."""
    metrics = extract_promotion_metrics(scores)
    messages = []
    for key, name, tolerance in (("miou", "mIoU", MIOU_TOLERANCE), ("object_f1", "object F1", OBJECT_F1_TOLERANCE)):
        if key in metrics and metrics[key] < baseline.get(key, 0) - tolerance:
            messages.append(f"{name} is {metrics[key]:.3f}, against {baseline[key]:.3f}")
    baseline_ious = [baseline.get(f"class {index}", 0) for index in range(len(scores["classes"]))]
    for index in find_regressed_classes(scores, baseline_ious):
        class_score = scores["classes"][index]
        messages.append(f"IoU of {class_score['name']} is {class_score['iou']:.3f}, against {baseline_ious[index]:.3f}")
    return messages
