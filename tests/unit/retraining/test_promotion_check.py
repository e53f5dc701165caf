"""The comparison of a candidate's metrics with the baseline."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from raypipe.retraining.promotion_check import find_regressions, update_baseline

IOU_DELTAS = st.floats(-0.03, 0.02)


def make_scores(class_ious):
    return {"miou": class_ious.mean(), "classes": [{"name": "", "iou": iou} for iou in class_ious]}


@given(st.lists(st.tuples(IOU_DELTAS, IOU_DELTAS), min_size=1, max_size=60))
def test_regressions_within_the_tolerance_do_not_accumulate(iou_deltas):
    promoted_ious = [np.array([0.6, 0.6])]
    baseline = update_baseline({}, make_scores(promoted_ious[0]))
    for iou_delta in iou_deltas:
        candidate_ious = promoted_ious[-1] + iou_delta
        if not find_regressions(make_scores(candidate_ious), baseline):
            baseline = update_baseline(baseline, make_scores(candidate_ious))
            promoted_ious.append(candidate_ious)
    assert promoted_ious[-1].mean() >= np.mean(promoted_ious, 1).max() - 0.005 - 1e-9
    assert (promoted_ious[-1] >= np.max(promoted_ious, 0) - 0.02 - 1e-9).all()
