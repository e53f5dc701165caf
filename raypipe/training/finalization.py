"""Select the final model, and write it with the metrics and the report."""

import logging
from collections import Counter
from dataclasses import replace

from raypipe import __version__
from raypipe.metrics.scores import ScoreSummary, aggregate_metrics
from raypipe.model_store.locator import PRE_REFIT_DIRECTORY_NAME
from raypipe.models import build_network
from raypipe.models.ensemble import merge_member_state_dicts
from raypipe.models.serialization import ModelMetadata, save_model, serialize_state_dict
from raypipe.report.pages import render_training_page
from raypipe.report.text import format_metrics
from raypipe.results.run_summary import CrossValidationSummary, FinalModelInfo, OptionalResults, RunSummary
from raypipe.training.checkpoints import StageResult
from raypipe.training.context import TrainingContext
from raypipe.training.examples import render_examples
from raypipe.training.model_selection import select_best_stage
from raypipe.training.run_directory import RunDirectory
from raypipe.training.trainer import StateDict
from raypipe.utils.formatting import format_count, format_item_list


def save_final_model(context: TrainingContext, run_directory: RunDirectory, initial_fingerprints: list[bytes]) -> None:
    """Select the final model and write the run's results. This is a collective operation.

    Args:
        context: The context after the last stage.
        run_directory: The output directory, which rank 0 writes.
        initial_fingerprints: The fingerprints of the images that the initial weights were trained on.
    """
    plan = context.plan
    members_by_name = _group_ensemble_members(context)
    is_refitted = plan.stages[-1].all_labels and context.state.latest == plan.stages[-1].name
    candidates = [_merge_fold_results(context, name, members) for name, members in members_by_name.items()]
    best_name, reason = select_best_stage(candidates[:-1] if is_refitted else candidates)
    final_name = candidates[-1].name if is_refitted else best_name
    scores_by_name = {candidate.name: candidate.scores for candidate in candidates}
    best_scores = scores_by_name[best_name]
    best_members = members_by_name[best_name]
    final_model = FinalModelInfo(
        stage=final_name, best_stage=best_name, reason=reason, scored=bool(best_scores) and not is_refitted
    )

    image_counts = context.count_images_by_split()
    labeled_fingerprints = context.distributed.all_gather_objects(
        [(sample.role, sample.fingerprint or b"") for sample in context.list_owned_samples() if sample.mask_uri]
    )

    def list_training_fingerprints(name: str) -> list[bytes]:
        splits = ("train", "held-out") if is_refitted and name == final_name else ("train",)
        run_fingerprints = (fingerprint for split, fingerprint in labeled_fingerprints if split in splits)
        return sorted({*initial_fingerprints, *run_fingerprints})

    extra_models = []
    if plan.config.train.keep_stages:
        extra_models += [(name, f"stages/{name}") for name in members_by_name]
    if is_refitted:
        extra_models.append((best_name, PRE_REFIT_DIRECTORY_NAME))
    for name, path in extra_models:
        metadata, weights = _assemble_model(context, name, members_by_name[name], final_model)
        if context.distributed.is_main_process:
            model_directory = f"{run_directory.uri}/{path}"
            save_model(model_directory, metadata, serialize_state_dict(weights), list_training_fingerprints(name))

    metadata, weights = _assemble_model(context, final_name, members_by_name[final_name], final_model)
    optional_results: OptionalResults = {}
    first_candidate = candidates[0]
    is_first_stage = members_by_name[first_candidate.name][0].name == plan.stages[0].name
    if first_candidate.method == "supervised" and is_first_stage:
        optional_results["labels_only"] = first_candidate.scores
    if plan.config.train.folds > 1:
        optional_results["folds"] = _summarize_folds(context, best_members, scores_by_name, metadata, weights)
    context.load_stage_weights(best_members[0].name)
    if not context.distributed.is_main_process:
        return

    examples = render_examples(context, best_members[0])
    save_model(
        run_directory.model_directory, metadata, serialize_state_dict(weights), list_training_fingerprints(final_name)
    )
    if skip_reasons := context.state.skipped:
        title = f"Skipped {format_count(len(skip_reasons), 'unlabelled image')}"
        context.log_message(format_item_list(title, sorted(skip_reasons.values())), logging.WARNING)
    selection_message = f"Selected the stage {best_name}: {reason}."
    if is_refitted:
        selection_message += " It was then refitted on all labels, so the final weights have no validation score."
    context.log_message(selection_message)
    if "folds" in optional_results:
        context.log_message(_format_fold_summary(optional_results["folds"], best_scores))
    context.checkpoints.wait_for_writes()
    summary = _build_run_summary(context, final_model, best_scores, optional_results, image_counts)
    report = render_training_page(summary, metadata.labels.classes, plan.choices, examples)
    run_directory.write_results(dict(summary), report)


def _group_ensemble_members(context: TrainingContext) -> dict[str, list[StageResult]]:
    """Return each candidate model's stage results: one, or one per fold. Only the largest ensembles are candidates."""
    groups: dict[str, list[StageResult]] = {}
    for result in context.state.list_trained_stages():
        groups.setdefault(result.name.partition(".")[0], []).append(result)
    fold_groups = {name: members for name, members in groups.items() if members[0].fold}
    groups = fold_groups or groups
    max_member_count = max(len(members) for members in groups.values())
    return {name: members for name, members in groups.items() if len(members) == max_member_count}


def _merge_fold_results(context: TrainingContext, name: str, members: list[StageResult]) -> StageResult:
    """Aggregate out-of-fold scores: each image is scored by the one member that was not trained on it."""
    image_scores = [score for member in members for score in member.images.values()]
    scores = aggregate_metrics(image_scores, context.plan.card.labels.classes) if image_scores else None
    return members[0].model_copy(update={"name": name, "scores": scores})


def _assemble_model(
    context: TrainingContext, name: str, members: list[StageResult], final_model: FinalModelInfo
) -> tuple[ModelMetadata, StateDict]:
    """Return the metadata and the merged weights of the candidate `name`. This is a collective operation."""
    member_weights = []
    for member in members:
        context.load_stage_weights(member.name)
        teacher_state = context.trainer.teacher.state_dict()
        member_weights.append({key: tensor.to("cpu", copy=True) for key, tensor in teacher_state.items()})
    provenance = {
        "raypipe": __version__,
        "delivered": final_model if name == final_model["stage"] else {"stage": name},
        "steps": context.state.steps,
        "config": context.plan.config.model_dump(),
    }
    metadata = context.plan.get_stage_metadata(members[0].name)
    network_spec = metadata.network.model_copy(update={"members": len(members)})
    metadata = metadata.model_copy(update={"network": network_spec, "provenance": provenance})
    return metadata, merge_member_state_dicts(member_weights)


def _summarize_folds(
    context: TrainingContext,
    members: list[StageResult],
    scores_by_name: dict[str, ScoreSummary | None],
    metadata: ModelMetadata,
    weights: StateDict,
) -> CrossValidationSummary:
    """Score the ensemble on the dataset's own validation split, if there is one. This is a collective operation."""
    ensemble_scores = None
    if validation_samples := context.run_manifest.get_validation_samples():
        network = build_network(metadata.network).eval()
        network.load_state_dict(weights)
        segmenter = replace(
            context.create_segmenter(), metadata=metadata, network=context.trainer.device_context.prepare_model(network)
        )
        if image_scores := context.score_images(segmenter, validation_samples):
            ensemble_scores = aggregate_metrics(list(image_scores.values()), metadata.labels.classes)
    return {
        "count": context.plan.config.train.folds,
        "members": len(members),
        "teacher_saw_validation": any(result.fold is None for result in context.state.finished),
        "each": [{"fold": member.fold, "scores": member.scores} for member in members],
        "out_of_fold": scores_by_name,
        "ensemble_on_validation": ensemble_scores,
    }


def _format_fold_summary(folds: CrossValidationSummary, scores: ScoreSummary | None) -> str:
    lines = [f"The model is an ensemble of {folds['members']} of {format_count(folds['count'], 'fold')}."]
    if scores:
        lines.append(f"Out of fold, on {format_count(scores['images'], 'image')}: {format_metrics(scores)}")
    if folds["teacher_saw_validation"]:
        lines.append("These scores are too high: the shared stages were trained on every fold's validation labels.")
    if ensemble_scores := folds["ensemble_on_validation"]:
        image_count_text = format_count(ensemble_scores["images"], "validation image")
        lines.append(f"The ensemble on your {image_count_text}: {format_metrics(ensemble_scores)}")
    return "\n".join(lines)


def _build_run_summary(
    context: TrainingContext,
    final_model: FinalModelInfo,
    validation_scores: ScoreSummary | None,
    optional_results: OptionalResults,
    image_counts: Counter[str],
) -> RunSummary:
    state = context.state
    return {
        "delivered": final_model,
        "held_out": validation_scores,
        **optional_results,
        "steps": state.steps,
        "seconds": context.time_budget.get_elapsed_seconds(),
        "workers": context.distributed.world_size,
        "device": context.distributed.device.type,
        "precision": context.trainer.device_context.precision,
        "images": {
            "train": image_counts["train"],
            "held_out": image_counts["held-out"] + image_counts["val"],
            "unlabeled": image_counts["unlabeled"],
            "excluded": image_counts["excluded"],
        },
        "skipped": sorted(state.skipped.values()),
        "stages": [result.to_summary() for result in state.finished],
        "curves": state.curves,
    }
