"""Time prediction and measuring against MONAI and scikit-image, and check ONNX Runtime against torch.

python benchmarks/prediction.py RUN TASK

RUN is a model trained on TASK/data. Its test images are predicted one by one, and as a mosaic of sixteen.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from measure import print_row
from PIL import Image
from plain import DEVICE, InMemoryDataset
from skimage.measure import label, regionprops_table

import raypipe
from raypipe.data.datasets.synthetic import generate_micrograph
from raypipe.data.images.io import DecodedImage, resize_image
from raypipe.metrics.scores import aggregate_metrics, score_image
from raypipe.metrics.shapes import measure_instances
from raypipe.models.serialization import load_model
from raypipe.models.swin_unetr import import_monai
from raypipe.utils.device import configure_malloc

# The scikit-image properties that correspond to raypipe's columns. It has no minimum Feret diameter.
REGION_PROPERTIES = (
    "label",
    "area",
    "equivalent_diameter_area",
    "feret_diameter_max",
    "perimeter_crofton",
    "axis_major_length",
    "axis_minor_length",
    "centroid",
    "bbox",
)
REGIONPROPS_SCRIPT = f"""
import sys, pandas, skimage.io, skimage.measure
table = skimage.measure.regionprops_table(skimage.io.imread(sys.argv[1]), properties={REGION_PROPERTIES})
pandas.DataFrame(table).to_csv(sys.argv[2])
"""


def time_call(function, *arguments):
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def time_python_process(*arguments):
    return time_call(lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True))[0]


def build_mosaic(arrays, crop_size):
    """Return a 4 x 4 grid of the top left crops of `arrays`, which repeat if there are fewer than 16."""
    crops = [arrays[index % len(arrays)][:crop_size, :crop_size] for index in range(16)]
    return np.vstack([np.hstack(crops[start : start + 4]) for start in range(0, 16, 4)])


def benchmark_tiled_prediction(run_directory, test_dataset):
    segmenter = raypipe.load(run_directory)
    (metadata, network) = load_model(run_directory)
    network.to(DEVICE)
    sliding_window_inference = import_monai().inferers.sliding_window_inference

    @torch.no_grad()
    def predict_with_monai(pixels):
        preprocessed_image = metadata.preparation.preprocess(DecodedImage(pixels))
        image = (
            torch.from_numpy(preprocessed_image.normalize(preprocessed_image.pixels)).permute(2, 0, 1)[None].to(DEVICE)
        )
        logits = sliding_window_inference(image, (metadata.tile,) * 2, 4, lambda tiles: network(tiles)["classes"])
        return (
            F.interpolate(logits, preprocessed_image.original_shape, mode="bilinear")[0].argmax(0).byte().cpu().numpy()
        )

    def predict_with_raypipe(pixels):
        return segmenter.segment_image(metadata.preparation.preprocess(DecodedImage(pixels))).class_indices

    images = [image.permute(1, 2, 0).contiguous().numpy() for image in test_dataset.images]
    ground_truths = [target.numpy() for target in test_dataset.targets]
    crop_size = min(min(target.shape) for target in ground_truths)
    mosaic = [build_mosaic(images, crop_size)], [build_mosaic(ground_truths, crop_size)]
    for tool, predict in (("MONAI", predict_with_monai), ("raypipe", predict_with_raypipe)):
        if tool == "raypipe":
            # The commands do this too. It is irreversible, so MONAI runs first.
            configure_malloc(retain_all_blocks=False)
        predict(images[0])
        for name, (inputs, targets) in (("test images", (images, ground_truths)), ("mosaic", mosaic)):
            seconds, masks = time_call(list, map(predict, inputs))
            scores = [score_image(*pair, len(segmenter.classes)) for pair in zip(targets, masks, strict=True)]
            megapixels_per_second = sum(target.size for target in targets) / 1e6 / seconds
            miou = aggregate_metrics(scores, segmenter.classes)["miou"]
            print_row(what=name, tool=tool, megapixels_a_second=megapixels_per_second, miou=miou)


def benchmark_onnx_agreement(run_directory, test_dataset, directory):
    (metadata, network) = load_model(run_directory)
    seconds = time_call(raypipe.export, run_directory, directory / "model.onnx")[0]
    session = onnxruntime.InferenceSession(directory / "model.onnx")
    equal_fractions = []
    for image in test_dataset.images[:8]:
        preprocessed_image = metadata.preparation.preprocess(DecodedImage(image.permute(1, 2, 0).contiguous().numpy()))
        rows, columns = (min(metadata.tile, length) // 32 * 32 for length in preprocessed_image.pixels.shape[:2])
        tile = preprocessed_image.normalize(preprocessed_image.pixels[:rows, :columns]).transpose(2, 0, 1)[None]
        with torch.no_grad():
            expected = network(torch.from_numpy(tile))["classes"].argmax(1).numpy()
        equal_fractions.append((session.run(["classes"], {"images": tile})[0].argmax(1) == expected).mean())
    print_row(what="ONNX", export_seconds=seconds, percent_equal=100 * float(np.mean(equal_fractions)))


def benchmark_measurement(directory):
    instance_ids = label(generate_micrograph(np.random.default_rng(0), 3520)[1]).astype(np.uint16)
    Image.fromarray(instance_ids).save(directory / "ids.png")
    regionprops_seconds = time_call(lambda: regionprops_table(instance_ids, properties=REGION_PROPERTIES))[0]
    raypipe_seconds = time_call(measure_instances, instance_ids, (instance_ids > 0).view(np.uint8))[0]
    print_row(
        what="measuring, function",
        objects=int(instance_ids.max()),
        regionprops=regionprops_seconds,
        raypipe=raypipe_seconds,
    )
    regionprops_seconds = time_python_process("-c", REGIONPROPS_SCRIPT, directory / "ids.png", directory / "table.csv")
    raypipe_seconds = time_python_process(
        "-m", "raypipe", "measure", directory / "ids.png", "--out", directory / "measured"
    )
    print_row(what="measuring, command", regionprops=regionprops_seconds, raypipe=raypipe_seconds)


def benchmark_startup(run_directory, test_dataset, directory):
    pixels = resize_image(test_dataset.images[0].permute(1, 2, 0).contiguous().numpy(), (1024, 1024))
    Image.fromarray(pixels.squeeze()).save(directory / "one.png")
    prediction_seconds = time_python_process(
        "-m", "raypipe", "predict", run_directory, directory / "one.png", "--out", directory / "one"
    )
    print_row(
        what="command to result", one_megapixel=prediction_seconds, help=time_python_process("-m", "raypipe", "--help")
    )


def main():
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    run_directory, task_directory = map(Path, sys.argv[1:])
    test_dataset = InMemoryDataset(task_directory / "test", reference=InMemoryDataset(task_directory / "data"))
    with TemporaryDirectory() as directory:
        benchmark_startup(run_directory, test_dataset, Path(directory))
        benchmark_measurement(Path(directory))
        benchmark_tiled_prediction(run_directory, test_dataset)
        benchmark_onnx_agreement(run_directory, test_dataset, Path(directory))


if __name__ == "__main__":
    main()
