"""Format the results of commands as plain text for a terminal."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from raypipe.utils.formatting import format_count

if TYPE_CHECKING:  # the CLI imports this module at start-up, which must not load NumPy
    from raypipe.results.summary import ResultSummary

# Display names, by score key.
METRIC_NAMES = {
    "miou": "mIoU",
    "dice": "Dice",
    "jaccard": "Foreground IoU",  # all foreground classes as one, averaged over images
    "ari": "ARI",
    "vi": "VI",
    "object_f1": "object F1",
}
STABILITY_METRIC_KEYS = (
    "temporal_consistency",
    "warped_temporal_consistency",
    "optical_flow_similarity",
    "object_recall",
    "markers_with_own_object",
)


def format_trial_length(fraction: float) -> str:
    """Describe a trial that runs for `fraction` of the full training length."""
    return "at full length" if fraction == 1 else f"at 1/{round(1 / fraction)} of the length"


def format_parameter_values(values: Mapping[str, object]) -> str:
    return ", ".join(f"{key}={value}" for key, value in values.items())


def format_metrics(scores: Mapping[str, Any]) -> str:
    """Return the dataset-level metrics of `scores` on one line."""
    metric_texts = [f"{METRIC_NAMES[key]} {scores[key]:.3f}" for key in ("miou", "dice", "jaccard", "ari", "vi")]
    if "object_f1" in scores:
        metric_texts.append(f"object F1 {scores['object_f1']:.3f}")
    if scores.get("d50_error") is not None:
        metric_texts.append(f"D50 {scores['d50_error']:+.1%}")
    line = ", ".join(metric_texts)
    return f"{line} (against weak labels)" if scores["against_weak_labels"] else line


def format_significant_digits(value: float | None) -> str:
    """Format `value` with three significant digits, but with all its integer digits. None becomes a dash."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_result_summary(summary: "ResultSummary") -> str:
    lines = [f"{format_count(summary['objects'], 'object')} in {format_count(summary['images'], 'image')}."]
    area_fractions = {row["name"]: row["fraction"] for row in summary["classes"]}
    for row in summary["sizes"]:
        d10, d50, d90 = (format_significant_digits(value) for value in (row["d10"], row["d50"], row["d90"]))
        lines.append(
            f"  {row['class']}: {area_fractions[row['class']]:.1%} of the area; {row['count']:,} objects, "
            f"{row['count_at_border']:,} at a border; D10 {d10}, D50 {d50}, D90 {d90}, "
            f"Sauter mean {format_significant_digits(row['sauter_mean'])} {row['unit']}"
        )
    if len(summary["units"]) > 1:
        lines.append(
            f"The units differ: {format_count(summary['units']['px'], 'image')} without a pixel size are measured "
            "in px, and the others in um. They are summarised separately; see the `unit` column, or set --pixel-size "
            "for all."
        )
    return "\n".join(lines)


def format_scores(scores: Mapping[str, Any]) -> str:
    """Format the result of `evaluate`: a table of per-class scores, then the dataset-level metrics."""
    name_width = max(len("class"), *(len(row["name"]) for row in scores["classes"]))
    lines = [f"{'class':{name_width}}    IoU   Dice"]
    lines += [f"{row['name']:{name_width}}  {row['iou']:.3f}  {row['dice']:.3f}" for row in scores["classes"]]
    if scores["absent"]:
        lines.append(f"Absent from the ground truth, and excluded from the means: {', '.join(scores['absent'])}")
    image_noun = "unseen image" if scores["held_out"] else "training image"
    lines.append(f"{format_metrics(scores)} on {format_count(scores['images'], image_noun)}")
    return "\n".join(lines)


def format_versions(versions: Sequence[Mapping[str, Any]]) -> str:
    """Format the versions of a model registry as a table."""
    lines = ["version  status    created (UTC)     mIoU"]
    for version in versions:
        miou = f"{version['scores']['miou']:.4f}" if version["scores"] else "-"
        timestamp = version["created"][:16].replace("T", " ")
        lines.append(f"{version['version']:7}  {version['status']:8}  {timestamp}  {miou:6}  {version['reason']}")
    return "\n".join(lines)


def format_stability_scores(scores: Mapping[str, Any]) -> str:
    """Format the result of `stability`."""
    lines = []
    for key in STABILITY_METRIC_KEYS:
        label = key.replace("_", " ").capitalize()
        value = "-" if scores[key] is None else f"{scores[key]:.3f}"
        lines.append(f"{label:28} {value}")
    counts = f"{format_count(scores['pairs'], 'pair')} of frames, {format_count(scores['markers'], 'moving marker')}"
    lines.append(f"{counts}; flow by {scores['flow']}")
    return "\n".join(lines)


def format_check_result(result: Mapping[str, Any]) -> str:
    """Format the result of `check`: dataset statistics, then the errors and warnings."""
    lines = [_format_image_counts(result)]
    if result["classes"]:
        lines.append(f"Labels: {' and '.join(result['formats'])}, read as {result['label_kind']} (data.label_kind)")
        name_width = max(len(row["name"]) for row in result["classes"])
        for row in result["classes"]:
            mask_value = f"  mask value {row['value']}" if result["formats"] == ["masks"] else ""
            lines.append(f"  {row['id']:3} {row['name']:{name_width}} {row['share']:6.1%}{mask_value}")
    if object_sizes := result["object_sizes"]:
        noun = "object" if result["label_kind"] == "objects" else "region"
        counts = f"{format_count(object_sizes['objects'], noun)} in {format_count(object_sizes['images'], 'image')}"
        diameters = "D10 {d10:.0f}, D50 {d50:.0f}, D90 {d90:.0f}".format(**object_sizes)
        lines.append(f"{counts}: {diameters} px in diameter")
    if pixel_sizes := result["pixel_sizes"]:
        min_pixel_size_text = f"{pixel_sizes[0]['micrometres']:g}"
        largest = f"{pixel_sizes[-1]['micrometres']:g}"
        size_range = min_pixel_size_text if min_pixel_size_text == largest else f"{min_pixel_size_text} to {largest}"
        tag_sources = ", ".join(sorted({row["source"] for row in pixel_sizes}))
        image_count = sum(row["images"] for row in pixel_sizes)
        lines.append(f"Pixel size: {size_range} um in {format_count(image_count, 'image')} ({tag_sources} tags)")
    if result["contact_sheet"]:
        lines.append(f"Label overlays: {result['contact_sheet']}")
    for issue in result["problems"]:
        lines.append(f"\n{issue['level'].capitalize()}: {issue['message']}")
    if not result["problems"]:
        lines.append("No problems found.")
    return "\n".join(lines)


def _format_image_counts(result: Mapping[str, Any]) -> str:
    line = f"{format_count(result['images'], 'image')}: {result['labeled']:,} labelled"
    if result["weak"]:
        line += f" ({result['weak']:,} weakly)"
    line += f", {result['unlabeled']:,} unlabelled"
    if result["unlabeled_opened"] < result["unlabeled"]:
        line += f", of which {result['unlabeled_opened']:,} were opened"
    return line
