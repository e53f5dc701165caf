"""Assign every image to a split by group, so that no validation image has a near-duplicate in the training set."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from raypipe.data.datasets.inspection import SampleInfo
from raypipe.data.datasets.manifest import Manifest, Sample, SplitName
from raypipe.data.datasets.scan import DatasetScan
from raypipe.data.labels.naming import strip_extension
from raypipe.errors import InputError

# With fewer labelled images, the accuracy lost by holding one out outweighs the value of a validation score.
MIN_IMAGES_FOR_VALIDATION_SPLIT = 6
DEFAULT_VALIDATION_FRACTION = 0.15
MAX_DEFAULT_VALIDATION_IMAGES = 100


def build_manifest(
    dataset: DatasetScan,
    validation_fraction: float | str,
    training_fingerprints: Iterable[bytes] = (),
    fold_count: int = 1,
    evaluation_samples: Sequence[Sample] = (),
) -> Manifest:
    """Split a scanned dataset into training, validation, excluded and unlabelled samples.

    Args:
        dataset: The scan result.
        validation_fraction: The value of `data.held_out`: a fraction of the labelled images, or "auto". It is ignored
            if there is a predefined validation set or cross-validation.
        training_fingerprints: The images that the warm-start model was trained on, which cannot be used for validation.
        fold_count: The number of cross-validation folds; 1 disables cross-validation.
        evaluation_samples: The validation samples of an earlier run. They and their near-duplicates are treated like
            the user's validation set.
    """
    labeled = dataset.labeled
    group_ids = dataset.group_ids
    class_pixel_counts = np.stack([sample.count_class_pixels(dataset.schema) for sample in labeled])
    trained_groups = dataset.find_duplicate_groups(training_fingerprints)
    evaluation_fingerprints = tuple(sample.fingerprint or b"" for sample in evaluation_samples)
    evaluation_groups = dataset.find_duplicate_groups(evaluation_fingerprints)
    evaluation_groups |= _find_groups_by_identity(dataset, evaluation_samples)
    validation_flags = [
        sample.pair.is_validation or group_id in evaluation_groups
        for sample, group_id in zip(labeled, group_ids, strict=True)
    ]

    folds_by_group = {}
    if fold_count > 1:
        eligible_group_sizes = Counter(
            group_id
            for group_id, is_validation in zip(group_ids, validation_flags, strict=True)
            if not is_validation and group_id not in trained_groups
        )
        folds_by_group = _assign_folds(labeled, group_ids, class_pixel_counts, eligible_group_sizes, fold_count)

    splits: list[SplitName]
    if any(validation_flags):
        splits = _apply_predefined_split(group_ids, validation_flags, trained_groups)
    elif folds_by_group:
        splits = ["train"] * len(labeled)
    else:
        validation_groups = _select_validation_groups(
            labeled, group_ids, class_pixel_counts, validation_fraction, trained_groups
        )
        splits = ["held-out" if group_id in validation_groups else "train" for group_id in group_ids]

    labeled_samples = [
        Sample(
            uri=sample.pair.image.uri,
            size=sample.pair.image.size,
            etag=sample.pair.image.etag,
            role=split,
            name=sample.pair.name,
            group=group_id,
            mask_uri=sample.mask_source.uri,
            mask_etag=sample.pair.label.etag,
            objects_uri=sample.mask_source.instance_mask_uri,
            drawn=sample.mask_source.rasterized_mask,
            height=sample.shape[0],
            width=sample.shape[1],
            digest=sample.image_digest,
            fingerprint=sample.fingerprint,
            class_pixels=pixel_counts.tolist(),
            fold=folds_by_group.get(group_id) if split == "train" else None,
            weak=sample.pair.is_weak,
            mask_digest=sample.mask_digest,
        )
        for sample, split, group_id, pixel_counts in zip(labeled, splits, group_ids, class_pixel_counts, strict=True)
    ]
    unlabeled_samples = _build_unlabeled_samples(dataset, labeled_samples, evaluation_samples)
    return Manifest([*labeled_samples, *unlabeled_samples], dataset.schema, evaluation_fingerprints)


def _collect_group_keys(dataset: DatasetScan, samples: Iterable[Sample]) -> set[str]:
    return {key for sample in samples if (key := dataset.get_group_key(sample.name)) is not None}


def _find_groups_by_identity(dataset: DatasetScan, reference_samples: Sequence[Sample]) -> set[int]:
    """Return the groups in which an image has the digest, URI or group key of a reference sample."""
    if not reference_samples:
        return set()
    digests = {sample.digest for sample in reference_samples}
    uris = {sample.uri for sample in reference_samples}
    group_keys = _collect_group_keys(dataset, reference_samples)
    return {
        group_id
        for sample, group_id in zip(dataset.labeled, dataset.group_ids, strict=True)
        if sample.image_digest in digests
        or sample.pair.image.uri in uris
        or dataset.get_group_key(sample.pair.name) in group_keys
    }


def _apply_predefined_split(
    group_ids: list[int], validation_flags: list[bool], trained_groups: set[int]
) -> list[SplitName]:
    """Return the split of each image. A validation image is excluded if its group is or was trained on."""
    if all(validation_flags):
        raise InputError("All labelled images are for validation. Put training images in images/ and masks/.")
    training_groups = trained_groups | {
        group_id for group_id, is_validation in zip(group_ids, validation_flags, strict=True) if not is_validation
    }
    splits: list[SplitName] = []
    for group_id, is_validation in zip(group_ids, validation_flags, strict=True):
        if not is_validation:
            splits.append("train")
        elif group_id in training_groups:
            splits.append("excluded")
        else:
            splits.append("val")
    return splits


def _build_unlabeled_samples(
    dataset: DatasetScan, labeled_samples: list[Sample], evaluation_samples: Sequence[Sample]
) -> list[Sample]:
    """An unlabelled image inherits the fold of its group, and is excluded if that group is used for validation."""
    validation_samples = [sample for sample in labeled_samples if sample.role in ("held-out", "val")]
    validation_group_keys = _collect_group_keys(dataset, [*validation_samples, *evaluation_samples])
    folds_by_group_key = {
        key: sample.fold for sample in labeled_samples if sample.fold and (key := dataset.get_group_key(sample.name))
    }
    samples = []
    for file in dataset.unlabeled:
        name = strip_extension(file.path)
        group_key = dataset.get_group_key(name) if validation_group_keys or folds_by_group_key else None
        split: SplitName = "excluded" if group_key in validation_group_keys else "unlabeled"
        fold = folds_by_group_key.get(group_key) if group_key else None
        samples.append(Sample(file.uri, file.size, file.etag, split, name, fold=fold))
    return samples


def _assign_folds(
    samples: list[SampleInfo],
    group_ids: list[int],
    class_pixel_counts: np.ndarray,
    group_sizes: Counter[int],
    fold_count: int,
) -> dict[int, int]:
    """Map each group in `group_sizes` to a 1-based fold.

    Groups are sorted by descending size, then by their rarest class, and each is added to the smallest fold.
    """
    group_count = len(group_sizes)
    if group_count < fold_count:
        fix = f"Use --folds {group_count} or fewer." if group_count > 1 else "Label more images, or omit --folds."
        raise InputError(
            f"--folds {fold_count} needs {fold_count} groups of labelled images, and there are {group_count}: "
            "duplicates and the frames of one video are one group, and images that an --init model was trained on "
            f"do not count. {fix}"
        )
    class_presence = class_pixel_counts > 0
    rarest_class_frequencies = np.where(class_presence, class_presence.sum(0), len(samples)).min(1).tolist()
    sorted_indices = sorted(
        range(len(samples)),
        key=lambda index: (
            -group_sizes[group_ids[index]],
            rarest_class_frequencies[index],
            samples[index].image_digest,
        ),
    )
    fold_sizes = [0] * fold_count
    folds_by_group = {}
    for group_id in dict.fromkeys(group_ids[index] for index in sorted_indices if group_ids[index] in group_sizes):
        fold_index = int(np.argmin(fold_sizes))
        folds_by_group[group_id] = fold_index + 1
        fold_sizes[fold_index] += group_sizes[group_id]
    return folds_by_group


def _select_validation_groups(
    samples: list[SampleInfo],
    group_ids: list[int],
    class_pixel_counts: np.ndarray,
    validation_fraction: float | str,
    trained_groups: set[int],
) -> set[int]:
    """Select the groups of the validation split.

    If weak and ground-truth labels are mixed, validation uses ground truth when there is enough of it. Otherwise all
    ground truth is kept for training.
    """
    ground_truth_group_ids = [
        group_id for sample, group_id in zip(samples, group_ids, strict=True) if not sample.pair.is_weak
    ]
    ground_truth_count = len(ground_truth_group_ids)
    ground_truth_groups = set(ground_truth_group_ids)
    excluded_groups = trained_groups
    if 0 < ground_truth_count < len(samples):
        if ground_truth_count >= MIN_IMAGES_FOR_VALIDATION_SPLIT and len(ground_truth_groups) > 1:
            weak_groups = set(group_ids) - ground_truth_groups
            target_count = _get_validation_count(ground_truth_count, validation_fraction)
            selected_groups = _select_stratified_groups(
                samples, group_ids, class_pixel_counts, target_count, trained_groups | weak_groups
            )
            if selected_groups:
                return selected_groups
        excluded_groups = trained_groups | ground_truth_groups
    target_count = _get_validation_count(len(samples), validation_fraction)
    return _select_stratified_groups(samples, group_ids, class_pixel_counts, target_count, excluded_groups)


def _get_validation_count(labeled_count: int, validation_fraction: float | str) -> int:
    if isinstance(validation_fraction, str):  # "auto"
        if labeled_count < MIN_IMAGES_FOR_VALIDATION_SPLIT:
            return 0
        return min(MAX_DEFAULT_VALIDATION_IMAGES, round(DEFAULT_VALIDATION_FRACTION * labeled_count))
    return max(1, round(validation_fraction * labeled_count)) if validation_fraction else 0


def _select_stratified_groups(
    samples: list[SampleInfo],
    group_ids: list[int],
    class_pixel_counts: np.ndarray,
    target_count: int,
    excluded_groups: set[int],
) -> set[int]:
    """Greedily select whole groups with about `target_count` images, keeping every class in the training set.

    The order depends only on the image pixels, so the split is the same for every seed, recipe and directory name.
    """
    group_sizes = Counter(group_ids)
    class_presence = {group_id: np.zeros(class_pixel_counts.shape[1], bool) for group_id in group_sizes}
    sort_keys: dict[int, bytes] = {}
    for sample, group_id, pixel_counts in zip(samples, group_ids, class_pixel_counts, strict=True):
        class_presence[group_id] |= pixel_counts > 0
        image_hash = hashlib.sha256(sample.image_digest.encode()).digest()
        sort_keys[group_id] = min(sort_keys.get(group_id, b"\xff"), image_hash)

    training_groups_per_class = np.sum(list(class_presence.values()), axis=0)
    uncovered_classes = training_groups_per_class > 0
    candidates = sorted(group_sizes.keys() - excluded_groups, key=lambda group_id: sort_keys[group_id])
    max_count = max(target_count, len(samples) // 2)
    selected_groups: set[int] = set()
    selected_count = 0
    while candidates and selected_count < target_count:
        if uncovered_classes.any():
            group_id = max(candidates, key=lambda candidate: (class_presence[candidate] & uncovered_classes).sum())
        else:
            group_id = candidates[0]
        candidates.remove(group_id)
        keeps_all_training_classes = (training_groups_per_class[class_presence[group_id]] > 1).all()
        if keeps_all_training_classes and selected_count + group_sizes[group_id] <= max_count:
            selected_groups.add(group_id)
            selected_count += group_sizes[group_id]
            training_groups_per_class -= class_presence[group_id]
            uncovered_classes &= ~class_presence[group_id]
    return selected_groups
