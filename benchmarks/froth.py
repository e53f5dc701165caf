"""Weak labels on a video whose frames all have boxes, and the student that learns from them.

python benchmarks/froth.py VIDEO BOXES.xml OUT [--parts boxes detector markers student]

BOXES.xml holds CVAT tracks. A box is matched if an instance's bounding box has an IoU of 0.5 with it, one to one.
`student` needs the output of `detector` in the same OUT.
"""

import argparse
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile
import torch
from measure import print_row, time_training
from plain import DEVICE
from scipy.ndimage import find_objects
from scipy.optimize import linear_sum_assignment
from skimage.segmentation import watershed
from torchvision.ops import box_iou

import raypipe
from raypipe.config import WeakLabelConfig
from raypipe.data.images.io import read_image
from raypipe.utils.device import DeviceContext, configure_malloc
from raypipe.weak.labeler import convert_to_rgb
from raypipe.weak.markers import find_markers
from raypipe.weak.sam import load_sam

ANNOTATED_FRAME_COUNT = 10
TEST_FRAME_COUNT = 20
GAP_FRAME_COUNT = 6
BASELINE_FRAME_COUNT = 2
BASELINE_BATCH_SIZE = 16
FRAME_STRIDE = 10
PARTS = "boxes", "markers", "detector", "student"


def compute_instance_boxes(instance_ids):
    return [
        [columns.start, rows.start, columns.stop, rows.stop]
        for rows, columns in filter(None, find_objects(instance_ids.astype(np.int32)))
    ]


def time_subprocess(*command_arguments):
    """Run a raypipe command and return its wall time in seconds."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "raypipe", *map(str, command_arguments)], check=True)
    return time.perf_counter() - start_time


class FrothBenchmark:
    def __init__(self, video_path, boxes_path, output_directory, student_minutes):
        self.video_path = video_path
        self.boxes_path = boxes_path
        self.output_directory = output_directory
        self.student_minutes = student_minutes
        self.ground_truth_boxes = defaultdict(list)
        for element in ElementTree.parse(boxes_path).iter("box"):
            if element.get("outside") != "1":
                box = [float(element.get(key)) for key in ("xtl", "ytl", "xbr", "ybr")]
                self.ground_truth_boxes[int(element.get("frame"))].append(box)
        self.frames = sorted(self.ground_truth_boxes)
        self.sampled_frames = self.frames[::FRAME_STRIDE]

    def read_frame(self, frame):
        return read_image(f"{self.video_path}::{frame}").pixels

    def score_boxes(self, boxes_by_frame):
        matched_count = 0
        for frame, boxes in boxes_by_frame.items():
            is_match = (
                box_iou(torch.tensor(self.ground_truth_boxes[frame]), torch.tensor(boxes).float().reshape(-1, 4)) >= 0.5
            ).numpy()
            matched_count += int(is_match[linear_sum_assignment(is_match, maximize=True)].sum())
        annotated_count = sum(len(self.ground_truth_boxes[frame]) for frame in boxes_by_frame)
        predicted_count = sum(map(len, boxes_by_frame.values()))
        return {"matched": matched_count / annotated_count, "drawn": annotated_count, "objects": predicted_count}

    def score_output(self, directory, frame_indices):
        return self.score_boxes(
            {
                frame: compute_instance_boxes(
                    tifffile.imread(directory / f"objects/{self.video_path.stem}_{frame:06}.tif")
                )
                for frame in frame_indices
            }
        )

    def benchmark_baseline(self, frame_indices):
        """SAM ViT-B in float32 as its documentation shows, with one embedding a frame. Loading is not timed."""
        from transformers import SamModel, SamProcessor

        model, processor = (
            component.from_pretrained("facebook/sam-vit-base") for component in (SamModel, SamProcessor)
        )
        model.to(DEVICE)
        predicted_boxes = defaultdict(list)
        embedding_seconds = 0
        start_time = time.perf_counter()
        for frame in frame_indices:
            inputs = processor(
                self.read_frame(frame), input_boxes=[self.ground_truth_boxes[frame]], return_tensors="pt"
            )
            with torch.no_grad():
                embedding_start_time = time.perf_counter()
                embedding = model.get_image_embeddings(inputs["pixel_values"].to(DEVICE)).cpu().to(DEVICE)
                embedding_seconds += time.perf_counter() - embedding_start_time
                for boxes in inputs["input_boxes"].float().to(DEVICE).split(BASELINE_BATCH_SIZE, 1):
                    logits = model(image_embeddings=embedding, input_boxes=boxes, multimask_output=False).pred_masks
                    (masks,) = processor.post_process_masks(
                        logits, inputs["original_sizes"], inputs["reshaped_input_sizes"]
                    )
                    predicted_boxes[frame] += [
                        box for mask in masks[:, 0].cpu().numpy() for box in compute_instance_boxes(mask)
                    ]
        seconds = (time.perf_counter() - start_time) / len(frame_indices)
        print_row(
            what="plain SAM",
            a_frame=seconds,
            embedding=embedding_seconds / len(frame_indices),
            **self.score_boxes(predicted_boxes),
        )

    def benchmark_boxes(self):
        self.benchmark_baseline(self.sampled_frames[:BASELINE_FRAME_COUNT])
        seconds = time_subprocess(
            "weak-label",
            self.video_path,
            "--boxes",
            self.boxes_path,
            "--every",
            FRAME_STRIDE,
            "--out",
            self.output_directory / "boxes",
        )
        print_row(
            what="all boxes",
            a_frame=seconds / len(self.sampled_frames),
            **self.score_output(self.output_directory / "boxes", self.sampled_frames),
        )
        print_row(
            what="all boxes, the plain loop's frames",
            **self.score_output(self.output_directory / "boxes", self.sampled_frames[:BASELINE_FRAME_COUNT]),
        )
        configure_malloc()
        sam = load_sam(WeakLabelConfig().sam)
        sam.move_to_device(DeviceContext.create())
        for frame in self.sampled_frames[:BASELINE_FRAME_COUNT]:
            rgb = convert_to_rgb(self.read_frame(frame))
            start_time = time.perf_counter()
            embedding = sam.compute_embedding(rgb)
            embedding_end_time = time.perf_counter()
            sam.decode_masks(embedding, np.array(self.ground_truth_boxes[frame]))
            print_row(
                what="raypipe's SAM",
                embedding=embedding_end_time - start_time,
                decoding=time.perf_counter() - embedding_end_time,
            )

    def benchmark_markers(self):
        for name, options in (("markers", ()), ("watershed", ("--set", "weak.sam=none"))):
            seconds = time_subprocess(
                "weak-label", self.video_path, "--every", FRAME_STRIDE, "--out", self.output_directory / name, *options
            )
            print_row(
                what=name,
                a_frame=seconds / len(self.sampled_frames),
                **self.score_output(self.output_directory / name, self.sampled_frames),
            )
        markers_by_frame = {frame: find_markers(self.read_frame(frame)) for frame in self.sampled_frames}
        print_row(
            what="unbounded watershed",
            **self.score_boxes(
                {
                    frame: compute_instance_boxes(watershed(-markers.log_intensity, markers.ids))
                    for frame, markers in markers_by_frame.items()
                }
            ),
        )

    def benchmark_detector(self):
        tracks = ElementTree.parse(self.boxes_path)
        for track in tracks.iter("track"):
            track[:] = [element for element in track if int(element.get("frame")) < ANNOTATED_FRAME_COUNT]
        tracks.write(self.output_directory / f"{self.video_path.stem}.xml")
        seconds = time_subprocess(
            "weak-label",
            self.video_path,
            "--boxes",
            self.output_directory / f"{self.video_path.stem}.xml",
            "--out",
            self.output_directory / "detector",
        )
        print_row(
            what="detector",
            seconds=seconds,
            **self.score_output(self.output_directory / "detector", self.frames[-TEST_FRAME_COUNT:]),
        )

    def copy_frames(self, directory, frame_indices, name):
        for subdirectory, suffix in (("images", "png"), ("objects", "tif")):
            (self.output_directory / name / subdirectory).mkdir(parents=True)
            for frame in frame_indices:
                shutil.copy(
                    directory / f"{subdirectory}/{self.video_path.stem}_{frame:06}.{suffix}",
                    self.output_directory / name / subdirectory,
                )
        shutil.copy(directory / "dataset.json", self.output_directory / name)
        return self.output_directory / name

    def benchmark_student(self):
        test_frames = self.frames[-TEST_FRAME_COUNT:]
        train_directory = self.copy_frames(
            self.output_directory / "detector", self.frames[: -TEST_FRAME_COUNT - GAP_FRAME_COUNT], "early"
        )
        test_directory = self.copy_frames(self.output_directory / "detector", test_frames, "late")
        time_training(
            train_directory,
            self.output_directory / "run",
            "--recipe",
            "froth",
            "--minutes",
            self.student_minutes,
            "--local",
        )
        seconds = time_subprocess(
            "predict", self.output_directory / "run", self.video_path, "--out", self.output_directory / "whole-video"
        )
        print_row(
            what="student",
            a_frame=seconds / len(self.frames),
            **self.score_output(self.output_directory / "whole-video", test_frames),
        )
        raypipe.weak_label(
            test_directory / "images", self.output_directory / "late-watershed", set={"weak.sam": "none"}
        )
        student_directory = self.copy_frames(self.output_directory / "detector", test_frames, "late-student")
        for path in (student_directory / "objects").iterdir():
            shutil.copy(self.output_directory / "whole-video/objects" / path.name, path)
        for masks in (self.output_directory / "late-watershed", test_directory, student_directory):
            scores = raypipe.stability(self.video_path, masks)
            print_row(what=masks.name, **scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("video", "boxes", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--minutes", type=float, default=3, help="for the student")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    benchmark = FrothBenchmark(arguments.video.resolve(), arguments.boxes, arguments.out, arguments.minutes)
    methods = (
        benchmark.benchmark_boxes,
        benchmark.benchmark_markers,
        benchmark.benchmark_detector,
        benchmark.benchmark_student,
    )
    for part, run_part in zip(PARTS, methods, strict=True):
        if part in arguments.parts:
            run_part()


if __name__ == "__main__":
    main()
