"""The Grafana dashboard. Its first row says whether the GPUs are fed."""

from typing import Any, NamedTuple

_SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_GRID_WIDTH = 24


class _Panel(NamedTuple):
    title: str
    unit: str
    queries: dict[str, str]  # by legend
    red_above: float | None = None


def _now(metric: str) -> str:
    return f'winnow_{metric}{{job="$job"}}'


def _rate(metric: str) -> str:
    return f"rate({_now(f'{metric}_total')}[$__rate_interval])"


def _per_step(seconds: str) -> str:
    return f"({seconds}) / ignoring (rank) group_left {_rate('steps')}"


def _age(event: str) -> str:
    return f"time() - max({_now(f'last_{event}_timestamp_seconds')})"


_WAIT, _COMPUTE = _rate("data_wait_seconds"), _rate("compute_seconds")
_THROUGHPUT = {"all ranks": f"sum({_rate('images')})"}
_BY_RANK = "rank {{rank}}"

_FIGURES = [
    _Panel("Images a second", "short", _THROUGHPUT),
    _Panel("Data wait, worst rank", "percentunit", {"wait": f"max({_WAIT} / ({_WAIT} + {_COMPUTE}))"}, 0.2),
    _Panel("Done", "percentunit", {"done": f"max({_now('epoch')} / {_now('planned_epochs')})"}),
    _Panel("Since the last batch", "s", {"age": _age("progress")}, 300),
    _Panel("Checkpoint age", "s", {"age": _age("checkpoint")}, 900),
    _Panel("Estimated noise", "percentunit", {"noise": f"max({_now('estimated_noise_ratio')})"}),
]
_CHARTS = [
    _Panel("Throughput, images a second", "short", _THROUGHPUT),
    _Panel(
        "Step time", "s", {"data wait": f"avg({_per_step(_WAIT)})", "compute": f"avg({_per_step(_COMPUTE)})"}
    ),
    _Panel(
        "Stragglers: step time before waiting for peers",
        "s",
        {_BY_RANK: _per_step(f"{_WAIT} + {_rate('own_compute_seconds')}")},
    ),
    _Panel("Losses", "short", {"{{term}}": f"max by (term) ({_now('loss')})"}),
    _Panel("Accuracy", "percentunit", {"{{split}}": f"max by (split) ({_now('accuracy_ratio')})"}),
    _Panel("Learning rate", "sci", {"backbone": f"max({_now('learning_rate')})"}),
    _Panel(
        "Labels and queue",
        "percentunit",
        {
            "estimated noise": f"max({_now('estimated_noise_ratio')})",
            "clean set": f"max({_now('clean_set_ratio')})",
            "queue fill": f"max({_now('queue_fill_ratio')})",
        },
    ),
    _Panel("Device memory", "bytes", {_BY_RANK: _now("device_memory_bytes")}),
    _Panel(
        "Faults since the last start",
        "short",
        {
            "non-finite steps": f"max({_now('skipped_steps_total')})",
            "damaged images": f"sum({_now('damaged_images_total')})",
        },
    ),
]


def dashboard() -> dict[str, Any]:
    panels = [
        *_grid(_FIGURES, "stat", columns=6, top=0, height=4),
        *_grid(_CHARTS, "timeseries", columns=3, top=4, height=8),
    ]
    run_choice = {"query": "label_values(winnow_steps_total, job)", "datasource": _SOURCE, "refresh": 2}
    return {
        "uid": "winnow",
        "title": "Winnow",
        "schemaVersion": 39,
        "refresh": "30s",
        "time": {"from": "now-3h", "to": "now"},
        "templating": {
            "list": [
                {"name": "datasource", "type": "datasource", "query": "prometheus"},
                {"name": "job", "label": "run", "type": "query", **run_choice},
            ]
        },
        "panels": [{"id": number, **panel} for number, panel in enumerate(panels, start=1)],
    }


def _grid(panels: list[_Panel], kind: str, columns: int, top: int, height: int) -> list[dict[str, Any]]:
    width = _GRID_WIDTH // columns
    placed = []
    for number, panel in enumerate(panels):
        row, column = divmod(number, columns)
        steps: list[dict[str, Any]] = [{"color": "green", "value": None}]
        steps += [{"color": "red", "value": panel.red_above}] if panel.red_above else []
        placed.append(
            {
                "title": panel.title,
                "type": kind,
                "datasource": _SOURCE,
                "gridPos": {"x": column * width, "y": top + row * height, "w": width, "h": height},
                "fieldConfig": {
                    "defaults": {"unit": panel.unit, "thresholds": {"mode": "absolute", "steps": steps}}
                },
                "targets": [
                    {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
                    for index, (legend, query) in enumerate(panel.queries.items())
                ],
            }
        )
    return placed
