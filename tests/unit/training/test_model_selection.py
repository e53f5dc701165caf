"""Selection of the best stage by its validation scores."""

import numpy as np

from raypipe.training.checkpoints import StageResult
from raypipe.training.model_selection import select_best_stage


def make_stage_result(name, *ious):
    classes = [{"name": f"class {index}", "iou": iou} for index, iou in enumerate(ious)]
    return StageResult(name=name, method="", started=0, scores={"miou": np.mean(ious), "classes": classes})


def test_the_teacher_is_selected_if_the_student_regresses_overall_or_on_a_class():
    teacher = make_stage_result("teacher", 0.8, 0.3)
    assert select_best_stage([teacher, make_stage_result("student", 0.85, 0.29)])[0] == "student"
    assert select_best_stage([teacher, make_stage_result("student", 0.79, 0.29)])[0] == "teacher"
    assert select_best_stage([teacher, make_stage_result("student", 0.99, 0.2)]) == (
        "teacher",
        "student is worse on class 1",
    )
