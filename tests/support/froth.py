"""Synthetic froth images with known bubbles, COCO box files for them, and SAM models that need no download."""

import json

import numpy as np
import torch
from torchvision.ops import box_iou

from raypipe.weak.merge import extract_instance_masks
from support import draw_discs

IMAGE_SHAPE = (128, 160)


def generate_bubbles(seed, shape=IMAGE_SHAPE):
    """Return non-overlapping circles as rows of (row, column, radius), the large ones first."""
    rng = np.random.default_rng(seed)
    circles = []
    for radius in [*rng.uniform(14, 20, 5), *rng.uniform(6, 9, 40)]:
        center = rng.uniform(radius, np.subtract(shape, radius))
        if all(np.hypot(*(center - circle[:2])) > radius + circle[2] for circle in circles):
            circles.append([*center, radius])
    return np.array(circles)


def render_froth(circles, shape=IMAGE_SHAPE, has_highlights=True):
    """Render `circles` under uneven illumination: as hemispheres with a central highlight, or else as dark discs."""
    y, x = np.indices(shape) + 0.5
    image = np.full(shape, 35.0)
    for row, column, radius in circles:
        relative_distance = np.hypot(y - row, x - column) / radius
        shading = 60 + 30 * np.sqrt(1 - relative_distance.clip(0, 1) ** 2)
        highlight = 130 * np.exp(-((relative_distance / 0.28) ** 2))
        image = np.where(relative_distance < 1, shading + highlight if has_highlights else 20, image)
    illumination = 0.7 + 0.4 * x / shape[1]
    noise = np.random.default_rng(len(circles)).normal(0, 1, shape)
    return (image * illumination + noise).clip(0, 255).astype(np.uint8)


def compute_bounding_boxes(circles):
    """Return the bounding box of each circle, as left, top, right and bottom."""
    return circles[:, [1, 0, 1, 0]] + circles[:, 2:] * [-1, -1, 1, 1]


def compute_box_recall(circles, instance_ids):
    """Return the fraction of `circles` whose bounding box has an IoU above 0.5 with that of an instance."""
    predicted_boxes = []
    for instance in extract_instance_masks(instance_ids).values():
        rows, columns = instance.slices
        predicted_boxes.append([columns.start, rows.start, columns.stop, rows.stop])
    ious = box_iou(torch.tensor(compute_bounding_boxes(circles)), torch.tensor(predicted_boxes, dtype=torch.float64))
    return float((ious.max(1).values > 0.5).double().mean())


def render_instance_ids(circles, shape=IMAGE_SHAPE):
    return draw_discs(shape, *circles)


def write_coco(path, boxes_by_name, shape=IMAGE_SHAPE):
    images = [
        {"id": image_id, "file_name": name, "height": shape[0], "width": shape[1]}
        for image_id, name in enumerate(boxes_by_name)
    ]
    annotations = [
        {"image_id": image_id, "category_id": 1, "bbox": [left, top, right - left, bottom - top]}
        for image_id, boxes in enumerate(boxes_by_name.values())
        for left, top, right, bottom in np.array(boxes, float).tolist()
    ]
    categories = [{"id": 1, "name": "bubble"}]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def build_tiny_sam():
    from transformers import SamConfig, SamModel

    config = SamConfig(
        vision_config={
            "hidden_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "global_attn_indexes": [0],
            "image_size": 256,
            "output_channels": 32,
            "num_pos_feats": 16,
            "mlp_dim": 32,
        },
        prompt_encoder_config={"hidden_size": 32, "image_size": 256},
        mask_decoder_config={"hidden_size": 32, "num_attention_heads": 2, "mlp_dim": 32, "iou_head_hidden_dim": 32},
    )
    torch.manual_seed(0)
    return SamModel(config).eval()


def save_stub_sam(directory):
    """Save a stub SAM whose logits are all positive, so that each mask fills its box and the box's margin."""
    model = build_tiny_sam()
    for layer in (model.mask_decoder.upscale_conv2, model.mask_decoder.output_hypernetworks_mlps[0].proj_out):
        torch.nn.init.zeros_(layer.weight)
        torch.nn.init.ones_(layer.bias)
    model.save_pretrained(directory)
    return str(directory)
