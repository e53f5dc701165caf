"""Render the example predictions of a training report."""

from raypipe.data.datasets.manifest import Sample
from raypipe.data.images.io import read_image
from raypipe.data.labels.masks import read_mask
from raypipe.metrics.scores import aggregate_metrics
from raypipe.training.checkpoints import StageResult
from raypipe.training.context import TrainingContext
from raypipe.visualization.overlay import Overlay, render_overlay

# The limits apply to the worst and to the best images separately.
MAX_EXAMPLES_PER_GROUP = 3
MAX_PIXELS_PER_GROUP = 2**21  # after scaling; it bounds the inference time, because the budget is almost exhausted


def render_examples(context: TrainingContext, result: StageResult) -> list[tuple[str, str, Overlay]]:
    """Return the name, caption and overlay of the worst and best validation images, for the current teacher."""
    metadata = context.model_metadata
    classes = metadata.labels.classes
    samples_by_uri = {sample.uri: sample for sample in context.run_manifest.samples if sample.mask_uri}
    image_mious = sorted((aggregate_metrics([score], classes)["miou"], uri) for uri, score in result.images.items())
    examples = [(samples_by_uri[uri], f"mIoU {miou:.3f}") for miou, uri in image_mious]
    if not examples:
        training_samples = context.run_manifest.filter_by_split("train")[:MAX_EXAMPLES_PER_GROUP]
        examples = [(sample, "a training image") for sample in training_samples]
    max_pixel_count = max(sample.height * sample.width for sample, _ in examples) * metadata.preparation.scale**2
    group_size = min(MAX_EXAMPLES_PER_GROUP, round(MAX_PIXELS_PER_GROUP / max_pixel_count))
    worst_end = max(1, group_size)
    best_start = max(worst_end, len(examples) - group_size)
    examples = examples[:worst_end] + examples[best_start:]

    def render_sample(sample: Sample) -> Overlay:
        image = read_image(sample.uri, metadata.preparation.crop_bottom)
        prediction = context.create_segmenter().segment_image(metadata.preparation.preprocess(image))
        mask = read_mask(sample.mask_source).crop_to_height(sample.height)
        return render_overlay(
            image.pixels,
            classes,
            mask=(prediction.class_indices, prediction.instance_ids),
            truth=(metadata.labels.to_class_indices(mask), mask.region_ids),
        )

    return [(sample.name, caption, render_sample(sample)) for sample, caption in examples]
