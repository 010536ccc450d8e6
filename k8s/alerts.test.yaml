# promtool test rules k8s/alerts.test.yaml
# Each case has a run that must raise the alert, and runs that must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'winnow_last_progress_timestamp_seconds{job="hung"}', values: 0x30}
      - {series: 'up{job="hung"}', values: 1x30}
      - {series: 'winnow_last_progress_timestamp_seconds{job="waiting"}', values: 0+60x4 stale}
      - {series: 'up{job="waiting"}', values: 1x4 0x25}
      - {series: 'winnow_last_progress_timestamp_seconds{job="healthy"}', values: 0+60x30}
      - {series: 'up{job="healthy"}', values: 1x30}
      - {series: 'winnow_last_progress_timestamp_seconds{job="finished"}', values: 0+60x4 stale}
      - {series: 'up{job="finished"}', values: 1x4 0 stale}
      - {series: 'up{job="not-winnow"}', values: 0x30}
    alert_rule_test:
      - {eval_time: 14m, alertname: WinnowJobStalled, exp_alerts: []}
      - eval_time: 20m
        alertname: WinnowJobStalled
        exp_alerts:
          - exp_labels: {job: hung, severity: critical}
            exp_annotations: {summary: "hung makes no progress. Look for pending pods, then at the log of pod 0."}
          - exp_labels: {job: waiting, severity: critical}
            exp_annotations: {summary: "waiting makes no progress. Look for pending pods, then at the log of pod 0."}

  - name: stalled, with no pod to scrape
    interval: 1m
    input_series:
      - {series: 'kube_pod_owner{job="ksm", namespace="a", pod="p1", owner_kind="Job", owner_name="queued"}', values: 1x30}
      - {series: 'kube_pod_status_phase{job="ksm", namespace="a", pod="p1", phase="Pending"}', values: 1x30}
      - {series: 'kube_pod_init_container_resource_requests{job="ksm", namespace="a", pod="p1", container="winnow-check"}', values: 6x30}
      - {series: 'kube_pod_owner{job="ksm", namespace="a", pod="p2", owner_kind="Job", owner_name="set-node-0"}', values: 1x30}
      - {series: 'kube_pod_status_phase{job="ksm", namespace="a", pod="p2", phase="Pending"}', values: 1x30}
      - {series: 'kube_pod_init_container_resource_requests{job="ksm", namespace="a", pod="p2", container="winnow-check"}', values: 6x30}
      - {series: 'kube_pod_owner{job="ksm", namespace="a", pod="p3", owner_kind="Job", owner_name="started"}', values: 1x30}
      - {series: 'kube_pod_status_phase{job="ksm", namespace="a", pod="p3", phase="Pending"}', values: 1x4 0x25}
      - {series: 'kube_pod_init_container_resource_requests{job="ksm", namespace="a", pod="p3", container="winnow-check"}', values: 6x30}
      - {series: 'kube_pod_owner{job="ksm", namespace="a", pod="p4", owner_kind="Job", owner_name="not-winnow"}', values: 1x30}
      - {series: 'kube_pod_status_phase{job="ksm", namespace="a", pod="p4", phase="Pending"}', values: 1x30}
      - {series: 'kube_pod_init_container_resource_requests{job="ksm", namespace="a", pod="p4", container="check"}', values: 6x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: WinnowJobStalled, exp_alerts: []}
      - eval_time: 12m
        alertname: WinnowJobStalled
        exp_alerts:
          - exp_labels: {namespace: a, job: queued, severity: critical}
            exp_annotations: {summary: "queued makes no progress. Look for pending pods, then at the log of pod 0."}
          - exp_labels: {namespace: a, job: set, severity: critical}
            exp_annotations: {summary: "set makes no progress. Look for pending pods, then at the log of pod 0."}

  - name: starved, if only on one rank
    interval: 1m
    input_series:
      - {series: 'winnow_data_wait_seconds_total{job="hungry", rank="0"}', values: 0x30}
      - {series: 'winnow_compute_seconds_total{job="hungry", rank="0"}', values: 0+60x30}
      - {series: 'winnow_data_wait_seconds_total{job="hungry", rank="1"}', values: 0+18x30}
      - {series: 'winnow_compute_seconds_total{job="hungry", rank="1"}', values: 0+42x30}
      - {series: 'winnow_data_wait_seconds_total{job="fed", rank="0"}', values: 0+6x30}
      - {series: 'winnow_compute_seconds_total{job="fed", rank="0"}', values: 0+54x30}
    alert_rule_test:
      - {eval_time: 8m, alertname: WinnowGpusStarved, exp_alerts: []}
      - eval_time: 20m
        alertname: WinnowGpusStarved
        exp_alerts:
          - exp_labels: {job: hungry, severity: warning}
            exp_annotations:
              summary: hungry waits for data over a fifth of the time. Add cores, or move the data closer.

  - name: non-finite loss, once for all nodes
    interval: 1m
    input_series:
      - {series: 'winnow_skipped_steps_total{job="unstable", instance="a"}', values: 0x4 1x25}
      - {series: 'winnow_skipped_steps_total{job="unstable", instance="b"}', values: 0x4 1x25}
      - {series: 'winnow_skipped_steps_total{job="restarted"}', values: 3x4 0x25}
    alert_rule_test:
      - eval_time: 6m
        alertname: WinnowLossNotFinite
        exp_alerts:
          - exp_labels: {job: unstable, severity: warning}
            exp_annotations:
              summary: unstable skipped steps whose loss was not finite. If it goes on, lower optimizer.lr.
      - {eval_time: 20m, alertname: WinnowLossNotFinite, exp_alerts: []}

  - name: collapsed clean set
    interval: 1m
    input_series:
      - {series: 'winnow_clean_set_ratio{job="collapsed"}', values: 0.6x4 0.02x25}
      - {series: 'winnow_clean_set_ratio{job="very-noisy"}', values: 0.2x30}
    alert_rule_test:
      - {eval_time: 4m, alertname: WinnowCleanSetCollapsed, exp_alerts: []}
      - eval_time: 12m
        alertname: WinnowCleanSetCollapsed
        exp_alerts:
          - exp_labels: {job: collapsed, severity: critical}
            exp_annotations: {summary: collapsed trusts under a tenth of its labels. Try more warmup_epochs.}

  - name: stale checkpoint, by each run's own interval
    interval: 1m
    input_series:
      - {series: 'winnow_last_checkpoint_timestamp_seconds{job="stale"}', values: 0x30}
      - {series: 'winnow_checkpoint_interval_seconds{job="stale"}', values: 300x30}
      - {series: 'winnow_last_checkpoint_timestamp_seconds{job="hourly"}', values: 0x30}
      - {series: 'winnow_checkpoint_interval_seconds{job="hourly"}', values: 3600x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: WinnowCheckpointStale, exp_alerts: []}
      - eval_time: 28m
        alertname: WinnowCheckpointStale
        exp_alerts:
          - exp_labels: {job: stale, severity: warning}
            exp_annotations: {summary: stale has missed three checkpoints. An eviction would lose that work.}
