"""Make weak labels from the boxes of ground-truth instances, and score them against those instances.

python benchmarks/from_boxes.py TASK OUT
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from measure import print_row
from PIL import Image
from scipy.ndimage import find_objects
from skimage.measure import label

import raypipe
from raypipe.metrics.matching import aggregate_instance_metrics, match_instances


def main():
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    task_directory, output_directory = map(Path, sys.argv[1:])
    instance_ids_by_name = {
        path.stem: label(np.asarray(Image.open(path)), connectivity=2)
        for path in (task_directory / "test/masks").iterdir()
    }
    (output_directory / "boxes").mkdir(parents=True)
    for name, instance_ids in instance_ids_by_name.items():
        corners = (
            [[columns.start, rows.start], [columns.stop, rows.stop]] for rows, columns in find_objects(instance_ids)
        )
        shapes = [{"label": "object", "shape_type": "rectangle", "points": points} for points in corners]
        (output_directory / f"boxes/{name}.json").write_text(json.dumps({"shapes": shapes}))

    start_time = time.perf_counter()
    raypipe.weak_label(task_directory / "test/images", output_directory / "data", boxes=output_directory / "boxes")
    seconds = time.perf_counter() - start_time
    scores = aggregate_instance_metrics(
        [
            match_instances(
                instance_ids, tifffile.imread(output_directory / f"data/objects/{name}.tif"), instance_ids >= 0
            )
            for name, instance_ids in instance_ids_by_name.items()
        ]
    )
    print_row(
        images=len(instance_ids_by_name),
        seconds=seconds,
        object_f1=scores["object_f1"],
        d50_error=scores["d50_error"],
        **scores["objects"],
    )


if __name__ == "__main__":
    main()
