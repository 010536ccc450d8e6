"""A finished run's summary, in sentences."""

from collections.abc import Iterator

from winnow.trainer.runs.folder import Summary

_MOST_NAMED = 5


def describe_result(summary: Summary) -> str:
    parts = (_accuracy, _labels, _copies, _groups, _classes)
    return "\n".join(line for part in parts for line in part(summary))


def _accuracy(summary: Summary) -> Iterator[str]:
    if summary.test_accuracy is not None:
        honest = summary.test_accuracy_without_leaks
        without = "" if honest is None else f" ({honest:.1%} without the copies of training images)"
        yield f"Test accuracy: {summary.test_accuracy:.1%}{without}"
    elif held := summary.held_out:
        low, high = held.interval
        yield (
            f"Accuracy on {held.images:,} held-out training images: {held.accuracy:.1%} "
            f"({low:.1%} to {high:.1%}). Wrong labels count as mistakes, so the true figure is likely higher."
        )
        if held.accuracy_by_audit is not None:
            yield (
                f"Against the audit's corrected labels it is {held.accuracy_by_audit:.1%}, "
                "which flatters the model wherever it errs as the audit does."
            )
    elif summary.val_accuracy is not None:
        yield (
            f"Validation accuracy: {summary.val_accuracy:.1%}. "
            "Wrong labels there lower it, and choosing the best epoch by it raises it a little."
        )
    if summary.delivered_epoch == 0:
        yield "The delivered model is the one from before the first epoch."


def _labels(summary: Summary) -> Iterator[str]:
    wrong, outside = summary.verdicts["mislabeled"], summary.verdicts["out_of_distribution"]
    if summary.can_judge:
        yield (
            f"{wrong + outside:,} of {summary.samples:,} labels look wrong "
            f"({wrong:,} mislabeled, {outside:,} of no class). "
            f"Estimated noise rate: {summary.estimated_noise_rate:.1%}."
        )
        if summary.evidence == "training":
            yield "Take that as a lower bound: the model hides any wrong labels that it has memorised."
    elif summary.evidence == "probe":
        yield "Cannot tell which labels are wrong: the features predict them no better than chance."
    else:
        yield (
            "Cannot tell which labels are wrong: the model has learnt either nearly all of them or none. "
            "A probe on a pretrained backbone that suits these images can: see `winnow audit`."
        )
    if (found := summary.detection) and found.wrong:
        yield (
            f"Against the known truth: {found.found:,} of {found.wrong:,} wrong labels found, "
            f"precision {found.precision:.1%}, F1 {found.f1:.3f}."
        )
    for split, counts in summary.evaluation_verdicts.items():
        if flagged := sum(counts.values()) - counts["clean"]:
            yield f"{flagged:,} of {sum(counts.values()):,} {split} labels look wrong."
    if summary.unlabelled:
        yield f"{summary.unlabelled:,} images are unlabelled. Each that could be read has a suggestion."
    if summary.damaged_images:
        yield f"{summary.damaged_images:,} damaged images were left out."


def _copies(summary: Summary) -> Iterator[str]:
    if (copies := summary.copies) and copies.groups:
        yield (
            f"{copies.images:,} images form {copies.groups:,} groups of copies, "
            f"{copies.conflicting_groups:,} of them with conflicting labels."
        )
        for split, leaked in copies.leaked.items():
            if leaked:
                yield f"Leak: {leaked:,} {split} images are copies of training images."


def _groups(summary: Summary) -> Iterator[str]:
    for split, shared in summary.shared_groups.items():
        if shared:
            yield f"Leak: {shared:,} {split} images are in a group that has training images too."


def _classes(summary: Summary) -> Iterator[str]:
    lines = [f"{' and '.join(map(repr, names))} look like one class." for names in summary.same_classes]
    lines += [
        f"{double.label!r} looks like two classes: "
        f"compare {double.examples[0][0]!r} with {double.examples[1][0]!r}."
        for double in summary.double_classes
    ]
    yield from lines[:_MOST_NAMED]
    if len(lines) > _MOST_NAMED:
        yield f"summary.json has {len(lines) - _MOST_NAMED:,} more findings about classes."
