"""Select the best stage by validation score, so that unlabelled images cannot degrade the final model undetected."""

from raypipe.metrics.scores import find_regressed_classes
from raypipe.training.checkpoints import StageResult

# Among stages that all outperform the first, a later one is preferred unless its mIoU is lower by more than this.
LATER_STAGE_MARGIN = 0.01


def select_best_stage(results: list[StageResult]) -> tuple[str, str]:
    """Return the name of the best of the training stages `results`, and the reason for selecting it."""
    scored_stages = [(result.name, result.scores) for result in results if result.scores]
    if not scored_stages:
        return results[-1].name, "it is the last stage, and there are no validation images to compare stages on"
    baseline_name, baseline = scored_stages[0]
    later_stages = scored_stages[1:]
    baseline_ious = [class_score["iou"] for class_score in baseline["classes"]]
    best_name = baseline_name
    best_miou = baseline["miou"]
    reason = "no later stage scores higher" if later_stages else "it is the only validated stage"
    for name, scores in later_stages:
        if scores["miou"] < max(baseline["miou"], best_miou - LATER_STAGE_MARGIN):
            continue
        regressed_indices = find_regressed_classes(scores, baseline_ious)
        if not regressed_indices:
            best_name = name
            best_miou = max(best_miou, scores["miou"])
            reason = f"its validation mIoU is {scores['miou']:.3f}, against {baseline['miou']:.3f} for {baseline_name}"
        elif best_name == baseline_name:
            class_names = ", ".join(baseline["classes"][index]["name"] for index in regressed_indices)
            reason = f"{name} is worse on {class_names}"
    return best_name, reason
