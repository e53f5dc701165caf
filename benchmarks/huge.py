"""Predict one image of 20,000 x 20,000 pixels, made by mirroring a small one, and measure tile boundary artefacts.

python benchmarks/huge.py RUN IMAGE OUT
"""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile
from measure import print_row

from raypipe.data.images.io import read_image
from raypipe.inference import instances, tiles
from raypipe.models.serialization import read_model_artifact

IMAGE_SIZE = 20_000


def main():
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    run_directory, image_path, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir(parents=True)
    source_pixels = read_image(str(image_path)).pixels
    tifffile.imwrite(
        output_directory / "huge.tif",
        np.pad(
            source_pixels, [*((0, IMAGE_SIZE - length) for length in source_pixels.shape[:2]), (0, 0)], "symmetric"
        ).squeeze(),
    )
    start_time = time.perf_counter()
    command = ["predict", run_directory, output_directory / "huge.tif", "--out", output_directory / "result", "--json"]
    stdout = subprocess.run([sys.executable, "-m", "raypipe", *command], check=True, stdout=subprocess.PIPE).stdout
    seconds = time.perf_counter() - start_time
    peak_kibibytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss

    # An artefact would show as more instance boundaries at the edges of tiles and bands than in adjacent rows.
    instance_ids = tifffile.imread(output_directory / "result/objects/huge.tif")
    metadata = read_model_artifact(run_directory).metadata
    boundary_counts = np.array(
        [np.count_nonzero(instance_ids[row] != instance_ids[row - 1]) for row in range(IMAGE_SIZE)]
    )
    model_input_size, separation_size = (
        round(IMAGE_SIZE * scale) for scale in (metadata.preparation.scale, min(1, metadata.preparation.scale))
    )
    tile_offsets, tile_size = tiles._compute_tile_layout(model_input_size, metadata.tile)
    band_height = max(2 * instances.BAND_CONTEXT_ROWS, instances.BAND_PIXELS // separation_size)
    relative_edge_rows = {
        "tile_edges": np.array([*tile_offsets[1:], *(offset + tile_size for offset in tile_offsets[:-1])])
        / model_input_size,
        "band_edges": np.arange(band_height, separation_size, band_height) / separation_size,
    }
    # Ids are upsampled from the separation scale, so the adjacent rows are also pixel edges at that scale.
    adjacent_offsets = np.r_[-14:-2, 3:15] / separation_size
    ratios = {}
    for name, edge_rows in relative_edge_rows.items():
        edge_counts, adjacent_counts = (
            boundary_counts[(IMAGE_SIZE * rows).round().astype(int)]
            for rows in (edge_rows, edge_rows[:, None] + adjacent_offsets)
        )
        ratios[name] = edge_counts.mean() / adjacent_counts.mean()
    instance_count = json.loads(stdout)["objects"]
    print_row(
        channels=source_pixels.shape[2],
        scale=metadata.preparation.scale,
        seconds=seconds,
        peak_gb=peak_kibibytes / 1e9 * 1024,
        objects=instance_count,
        **ratios,
    )


if __name__ == "__main__":
    main()
