"""Register a candidate model: copy it into the registry, score the copy, and promote or reject it."""

import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from raypipe.data.datasets.inspection import validate_samples_unchanged
from raypipe.data.datasets.manifest import Manifest
from raypipe.data.images.near_duplicates import find_duplicates, stack_fingerprints
from raypipe.errors import EndpointUnreachableError, InputError
from raypipe.inference.segmenter import load
from raypipe.metrics.scores import ScoreSummary
from raypipe.model_store.locator import (
    PRE_REFIT_DIRECTORY_NAME,
    get_pre_refit_model_uri,
    load_training_fingerprints,
    read_model_metadata,
)
from raypipe.model_store.registry import (
    DriftMetrics,
    ModelVersion,
    NewImageCounts,
    Registry,
    RegistryIndex,
    VersionInfo,
    generate_unique_name,
)
from raypipe.models.serialization import read_model_artifact
from raypipe.retraining.changes import compute_content_digest, validate_label_compatibility
from raypipe.retraining.evaluation_set import EvaluationSet
from raypipe.retraining.promotion_check import (
    BaselineMetrics,
    extract_promotion_metrics,
    find_regressions,
    update_baseline,
)
from raypipe.storage import filesystem
from raypipe.utils.formatting import format_count

logger = logging.getLogger(__name__)

RUN_FILE_NAMES = ("manifest.parquet", "metrics.json", "config.yaml", "report.html")


@dataclass(frozen=True)
class _PromotionDecision:
    is_promoted: bool
    reason: str  # stored in `registry.json`


def register_candidate(
    registry: Registry,
    base_index: RegistryIndex,
    model_directory: str,
    *,
    renew_evaluation_set: bool = False,
    new_image_counts: NewImageCounts | None = None,
    drift: DriftMetrics | None = None,
    listing_digest: str | None = None,
) -> VersionInfo:
    """Add a model to the registry as a new version, which becomes current if it passes the promotion check.

    Args:
        registry: An existing registry.
        base_index: The index at the time when the candidate's training started.
        model_directory: The candidate model.
        renew_evaluation_set: Replace the registry's evaluation set with the candidate's validation images.
        new_image_counts: Recorded in the version.
        drift: Recorded in the version.
        listing_digest: Recorded in the version.
    """
    start_time = time.monotonic()
    current_version = base_index.get_current_version()
    current_directory = registry.get_version_directory(current_version) if current_version else None
    metadata = read_model_artifact(model_directory).metadata
    crop_bottom = metadata.preparation.crop_bottom
    if current_directory:
        validate_label_compatibility(metadata.labels, crop_bottom, read_model_metadata(current_directory))
    candidate_path = registry.copy_version_files(_collect_version_files(model_directory))
    candidate_directory = f"{registry.uri}/{candidate_path}"
    manifest = Manifest.read_if_exists(candidate_directory)

    evaluation_path = base_index.held_out
    if manifest and (renew_evaluation_set or not evaluation_path):
        evaluation_path = _create_evaluation_set(registry, manifest, crop_bottom, current_directory) or evaluation_path
    evaluation_set = EvaluationSet(f"{registry.uri}/{evaluation_path}") if evaluation_path else None
    scores = evaluation_set.evaluate_version(candidate_directory) if evaluation_set else None

    baseline = current_version.bar if current_version and current_version.held_out == evaluation_path else {}
    if current_directory and evaluation_set and not baseline:
        baseline = extract_promotion_metrics(evaluation_set.evaluate_version(current_directory))
    decision = _decide_promotion(candidate_directory, scores, current_version, evaluation_set, baseline)

    candidate = ModelVersion(
        path=candidate_path,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        verdict="promoted" if decision.is_promoted else "rejected",
        reason=decision.reason,
        parent=base_index.current,
        held_out=evaluation_path,
        scores={key: value for key, value in scores.items() if key != "diameter_percentiles"} if scores else None,
        bar=update_baseline(baseline if decision.is_promoted or not scores else {}, scores),
        new=new_image_counts,
        drift=drift,
        listing=listing_digest,
        content=compute_content_digest(manifest) if manifest else None,
        gate_seconds=round(time.monotonic() - start_time, 1),
    )
    index, version = registry.add_version(candidate, base_index)
    outcome = "is now current" if version.verdict == "promoted" else f"is rejected, and {index.current} stays current"
    logger.info("Version %d %s: %s. %s", version.version, outcome, version.reason, _format_evaluation_summary(scores))
    return index.build_version_info(version, registry.uri)


def _decide_promotion(
    candidate_directory: str,
    scores: ScoreSummary | None,
    current_version: ModelVersion | None,
    evaluation_set: EvaluationSet | None,
    baseline: BaselineMetrics,
) -> _PromotionDecision:
    if current_version is None:
        return _PromotionDecision(True, "it is the first")
    if not (evaluation_set and scores):
        return _PromotionDecision(False, "it has no fair score, having been trained on the evaluation set")
    if not baseline:
        return _PromotionDecision(False, f"version {current_version.version} has no fair score to compare it with")
    regressions = find_regressions(scores, baseline)
    if not regressions:
        regressions = _find_refit_regressions(candidate_directory, evaluation_set, baseline)
    if regressions:
        return _PromotionDecision(False, f"it is worse than the best so far: {'; '.join(regressions)}")
    return _PromotionDecision(True, f"its mIoU is {scores['miou']:.3f}, against {baseline['miou']:.3f} at best so far")


def _collect_version_files(model_directory: str) -> dict[str, str]:
    """Map paths in the version directory to source URIs: the model's files, and its run's files if it is in a run."""
    run_directory, _, directory_name = model_directory.rpartition("/")
    model_files, _ = filesystem.list_directory(model_directory)
    source_uris = {f"model/{file.path}": file.uri for file in model_files}
    if directory_name == "model" and filesystem.is_file(f"{run_directory}/metrics.json"):
        pre_refit_files, _ = filesystem.list_directory(f"{run_directory}/{PRE_REFIT_DIRECTORY_NAME}")
        source_uris |= {f"{PRE_REFIT_DIRECTORY_NAME}/{file.path}": file.uri for file in pre_refit_files}
        for name in RUN_FILE_NAMES:
            if filesystem.is_file(f"{run_directory}/{name}"):
                source_uris[name] = f"{run_directory}/{name}"
    return source_uris


def _create_evaluation_set(
    registry: Registry, manifest: Manifest, crop_bottom: int, current_directory: str | None
) -> str | None:
    """Copy a run's validation images that the current version was not trained on into the registry.

    Returns:
        The directory relative to the registry, or None if there are no such images or their files have changed.
    """
    training_vectors = stack_fingerprints(
        load_training_fingerprints(get_pre_refit_model_uri(current_directory)) if current_directory else []
    )
    samples = [
        sample
        for sample in manifest.get_validation_samples()
        if not find_duplicates(sample.fingerprint or b"", training_vectors).any()
    ]
    if not samples:
        return None
    try:
        validate_samples_unchanged(samples, crop_bottom)
    except EndpointUnreachableError:
        raise
    except InputError:
        logger.warning(
            "The run's validation images have moved or changed, so the registry cannot copy them as an evaluation set."
        )
        return None
    path = f"held-out/{generate_unique_name()}"
    EvaluationSet(f"{registry.uri}/{path}").write_samples(samples, manifest.scheme, crop_bottom)
    return path


def _find_refit_regressions(
    version_directory: str, evaluation_set: EvaluationSet, baseline: BaselineMetrics
) -> list[str]:
    """Check the refitted weights, if any. Their scores are biased upwards, so they never raise the baseline."""
    if get_pre_refit_model_uri(version_directory) == f"{version_directory}/model":
        return []
    scores = evaluation_set.evaluate_model(load(version_directory))
    return find_regressions(scores, baseline) if scores else []


def _format_evaluation_summary(scores: ScoreSummary | None) -> str:
    if not scores:
        return "It has no score on the evaluation set."
    summary = f"It was scored on an evaluation set of {format_count(scores['images'], 'image')}"
    if scores["against_weak_labels"]:
        summary += ", against weak labels"
    if scores["absent"]:
        summary += f", with no {' or '.join(scores['absent'])} in any"
    return f"{summary}."
