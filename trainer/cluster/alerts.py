"""Prometheus alert rules, and the objects that hand them and the pods to the Prometheus Operator."""

from winnow.trainer.cluster.jobs import CHECK_CONTAINER, REPLICATED_JOB
from winnow.trainer.cluster.pods import APP_LABEL, RUN_LABEL, Manifest

_BY_RUN = "by (namespace, job)"


def _alert(name: str, expression: str, duration: str, severity: str, summary: str) -> Manifest:
    return {
        "alert": name,
        "expr": expression,
        "for": duration,
        "labels": {"severity": severity},
        "annotations": {"summary": summary},
    }


def _has_pending_pods() -> str:
    """From kube-state-metrics, because Prometheus has no target for a pod that has not started."""
    pods = " and on (namespace, pod) ".join(
        (
            'kube_pod_owner{owner_kind="Job"}',
            'kube_pod_status_phase{phase="Pending"} == 1',
            f'kube_pod_init_container_resource_requests{{container="{CHECK_CONTAINER}"}}',
        )
    )
    run_name = f"(.+?)(-{REPLICATED_JOB}-0)?"  # a JobSet adds to the name of its Job
    return f'max {_BY_RUN} (label_replace({pods}, "job", "$1", "owner_name", "{run_name}"))'


def alert_rules() -> Manifest:
    waiting, computing = (f"rate(winnow_{part}_seconds_total[5m])" for part in ("data_wait", "compute"))
    last_progress = "winnow_last_progress_timestamp_seconds"
    # A job whose pods wait for each other exports nothing, but its targets are still listed.
    vanished = f"max {_BY_RUN} (up) == 0 and on (namespace, job) max_over_time({last_progress}[1d])"
    rules = [
        _alert(
            "WinnowJobStalled",
            f"time() - max {_BY_RUN} ({last_progress}) > 300 or ({vanished}) or {_has_pending_pods()}",
            "10m",
            "critical",
            "{{ $labels.job }} makes no progress. Look for pending pods, then at the log of pod 0.",
        ),
        _alert(
            "WinnowGpusStarved",
            # One starved rank holds up all the others.
            f"max {_BY_RUN} ({waiting} / ({waiting} + {computing})) > 0.2",
            "10m",
            "warning",
            "{{ $labels.job }} waits for data over a fifth of the time. Add cores, or move the data closer.",
        ),
        _alert(
            "WinnowLossNotFinite",
            f"max {_BY_RUN} (increase(winnow_skipped_steps_total[10m])) > 0",
            "0m",
            "warning",
            "{{ $labels.job }} skipped steps whose loss was not finite. If it goes on, lower optimizer.lr.",
        ),
        _alert(
            "WinnowCleanSetCollapsed",
            f"min {_BY_RUN} (winnow_clean_set_ratio) < 0.1",
            "5m",
            "critical",
            "{{ $labels.job }} trusts under a tenth of its labels. Try more warmup_epochs.",
        ),
        _alert(
            "WinnowCheckpointStale",
            f"max {_BY_RUN} (time() - winnow_last_checkpoint_timestamp_seconds"
            " - 3 * winnow_checkpoint_interval_seconds) > 0",
            "10m",
            "warning",
            "{{ $labels.job }} has missed three checkpoints. An eviction would lose that work.",
        ),
    ]
    return {"groups": [{"name": "winnow", "rules": rules}]}


def operator_objects() -> list[Manifest]:
    labels = {APP_LABEL: "winnow"}
    specs = {
        "PodMonitor": {
            "selector": {"matchLabels": labels},
            "jobLabel": RUN_LABEL,
            "podMetricsEndpoints": [{"port": "metrics", "interval": "15s"}],
        },
        "PrometheusRule": alert_rules(),
    }
    metadata = {"name": "winnow", "labels": labels}
    return [
        {"apiVersion": "monitoring.coreos.com/v1", "kind": kind, "metadata": metadata, "spec": spec}
        for kind, spec in specs.items()
    ]
