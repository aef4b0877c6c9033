"""A dashboard: its variables, its rows of panels, and its JSON."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grafana_foundation_sdk.builders import dashboard as sdk
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from dashboards.links import UID_PREFIX
from dashboards.panels import DATASOURCE, Panel

TAG = "gpu-node-exporter"


def _variable(name: str, label: str, query: str) -> sdk.QueryVariable:
    return (
        sdk.QueryVariable(name)
        .label(label)
        .datasource(DATASOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


JOB = (
    _variable("job", "Job", "label_values(gpu_exporter_build_info, job)")
    .multi(True)
    .include_all(True)
    .current(model.VariableOption(text=["All"], value=["$__all"]))
)
NODE = _variable("instance", "Node", 'label_values(gpu_exporter_build_info{job=~"$job"}, instance)')
GPU = _variable("gpu", "GPU", 'label_values(gpu_up{job=~"$job", instance="$instance"}, gpu)')

# `.+` if the recording rules ran at both ends of the time range, and else empty.
_RULES_RAN = "group(job:gpu_up:count) and group(job:gpu_up:count offset ${__range_s}s)"
RECORDED = (
    _variable("recorded", "", f'query_result(label_replace({_RULES_RAN}, "jobs", ".+", "", ""))')
    .regex('/jobs="([^"]+)"/')
    .hide(model.VariableHide.HIDE_VARIABLE)
)


@dataclass(frozen=True)
class Board:
    """`scope` holds the label matchers that every query gets. `rows` maps titles to panels."""

    name: str
    title: str
    description: str
    scope: str
    variables: Sequence[sdk.QueryVariable]
    rows: Mapping[str, Sequence[Panel]]
    since: str = "now-3h"

    def to_json(self) -> str:
        document = json.loads(JSONEncoder().encode(self._build()))
        _complete(document)
        return json.dumps(document, indent=2, sort_keys=True, ensure_ascii=False) + "\n"

    def _build(self) -> model.Dashboard:
        others = sdk.DashboardLink("GPU dashboards").type(model.DashboardLinkType.DASHBOARDS)
        board = (
            sdk.Dashboard(f"GPU nodes / {self.title}")
            .uid(UID_PREFIX + self.name)
            .description(self.description)
            .tags([TAG])
            .time(self.since, "now")
            .refresh("1m")
            .tooltip(model.DashboardCursorSync.CROSSHAIR)
            .link(others.tags([TAG]).include_vars(True).keep_time(True))
            .with_variable(
                sdk.DatasourceVariable("datasource").label("Data source").type("prometheus")
            )
        )
        for variable in self.variables:
            board.with_variable(variable)
        for title, panels in self.rows.items():
            board.with_row(sdk.Row(title))
            for panel in panels:
                board.with_panel(panel.build(self.scope))
        return board.build()


def _complete(document: dict[str, Any]) -> None:
    """Number the panels, and drop the SDK's defaults that Grafana's schema doesn't have."""
    for number, panel in enumerate(document["panels"], start=1):
        panel["id"] = number
        panel.get("options", {}).pop("footer", None)
    for link in document["links"]:
        # The SDK's default hides the links in a menu.
        del link["placement"]
    for variable in document["templating"]["list"]:
        for key in ("auto", "auto_count", "auto_min"):
            variable.pop(key, None)
        # A shared link must not pin what a hidden variable found out.
        variable["skipUrlSync"] = variable.get("hide") == model.VariableHide.HIDE_VARIABLE
