"""The kinds of panel. Each is data, and `build` turns it into the SDK's builder."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from string import ascii_uppercase
from typing import NamedTuple, TypeVar

from grafana_foundation_sdk.builders import common, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.builders.dashboard import DashboardLink, FieldColor
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards import links
from dashboards.links import Link
from dashboards.promql import scoped
from dashboards.style import Style

DATASOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")

_Any = TypeVar("_Any", stat.Panel, timeseries.Panel, table.Panel, heatmap.Panel)
_Styled = TypeVar("_Styled", stat.Panel, timeseries.Panel)

# A column's heading, where it isn't the label's name with a capital.
_HEADINGS = {
    "instance": "Node",
    "gpu": "GPU",
    "gpu_instance": "MIG instance",
    "name": "Model",
    "uuid": "UUID",
    "mig_uuid": "MIG UUID",
    "pci_bus_id": "PCI address",
    "vbios": "VBIOS",
    "cuda_version": "CUDA version",
    "alertname": "Alert",
    "fstype": "Type",
    "job_name": "Training job",
}


@dataclass(frozen=True)
class Panel(ABC):
    title: str
    description: str
    _: KW_ONLY
    width: int = 8
    height: int = 8
    empty: str = "Not reported"
    """What to show when no series comes back."""

    @abstractmethod
    def build(self, scope: str) -> Builder[model.Panel]:
        """The panel, with its queries kept to the label matchers in `scope`."""

    def _framed(self, panel: _Any, queries: list[prometheus.Dataquery]) -> _Any:
        for letter, query in zip(ascii_uppercase, queries, strict=False):
            panel.with_target(query.ref_id(letter))
        panel.title(self.title).description(self.description).no_value(self.empty)
        return panel.datasource(DATASOURCE).span(self.width).height(self.height)


def _query(expression: str, scope: str, *, instant: bool = False) -> prometheus.Dataquery:
    query = prometheus.Dataquery().datasource(DATASOURCE).expr(scoped(expression, scope))
    return query.instant() if instant else query.range()


def _styled(panel: _Styled, style: Style) -> _Styled:
    panel.unit(style.unit).thresholds(style.thresholds()).mappings(style.mappings())
    if style.low is not None:
        panel.min(style.low)
    if style.decimals is not None:
        panel.decimals(style.decimals)
    return panel


@dataclass(frozen=True)
class Stat(Panel):
    """One current figure, or with `text` a label of the series in its place."""

    style: Style
    expression: str
    _: KW_ONLY
    text: str = ""
    width: int = 3
    height: int = 4

    def build(self, scope: str) -> stat.Panel:
        query = _query(self.expression, scope, instant=True).legend_format(self.text or self.title)
        return (
            _styled(self._framed(stat.Panel(), [query]), self.style)
            .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
            .color_scheme(FieldColor().mode(model.FieldColorModeId.THRESHOLDS))
            .graph_mode(options.BigValueGraphMode.NONE)
            .text_mode(options.BigValueTextMode("name" if self.text else "value"))
        )


@dataclass(frozen=True)
class Graph(Panel):
    """Series over time. `series` maps each legend to its expression."""

    style: Style
    series: Mapping[str, str]
    _: KW_ONLY
    stacked: bool = False
    link: Link | None = None

    def build(self, scope: str) -> timeseries.Panel:
        queries = [_query(e, scope).legend_format(legend) for legend, e in self.series.items()]
        legend = common.VizLegendOptions().show_legend(True)
        tooltip = common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI)
        panel = (
            _styled(self._framed(timeseries.Panel(), queries), self.style)
            .legend(legend.placement(options.LegendPlacement.BOTTOM))
            .tooltip(tooltip.sort(options.SortOrder.DESCENDING))
            .color_scheme(FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
            .show_points(options.VisibilityMode.NEVER)
        )
        if self.style.high is not None:
            panel.axis_soft_max(self.style.high)
        if self.style.steps:
            dashed = options.GraphThresholdsStyleMode.DASHED
            panel.thresholds_style(common.GraphThresholdsStyleConfig().mode(dashed))
        if self.stacked:
            panel.stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
            panel.fill_opacity(40)
        if self.link:
            panel.data_links([DashboardLink(self.link.title).url(self.link.url)])
        return panel


@dataclass(frozen=True)
class Heatmap(Panel):
    """A histogram over time. `unit` is that of its buckets' bounds."""

    unit: str
    expression: str

    def build(self, scope: str) -> heatmap.Panel:
        query = _query(self.expression, scope).format(PromQueryFormat.HEATMAP)
        colors = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Blues")
        return (
            self._framed(heatmap.Panel(), [query.legend_format("{{le}}")])
            .calculate(False)
            .color(colors.fill("dark-blue").exponent(0.5).steps(64))
            .y_axis(heatmap.YAxisConfig().unit(self.unit))
            .tooltip(heatmap.HeatmapTooltip().mode(options.TooltipDisplayMode.SINGLE))
            .max_data_points(120)
        )


class Column(NamedTuple):
    """A table's column of values. Without a style it only brings rows, and is hidden."""

    heading: str
    expression: str
    style: Style | None = None

    def properties(self) -> list[model.DynamicConfigValue]:
        if self.style is None:
            return []
        values: dict[str, object] = {"unit": self.style.unit, "decimals": self.style.decimals}
        values["mappings"] = self.style.mappings() or None
        if self.style.steps:
            values["thresholds"] = self.style.thresholds().build()
            values["custom.cellOptions"] = {"type": "color-text"}
        return [model.DynamicConfigValue(k, v) for k, v in values.items() if v is not None]


@dataclass(frozen=True)
class Table(Panel):
    """A row for each set of values of `labels`. Nodes and GPUs link to their dashboards."""

    labels: str
    columns: tuple[Column, ...]
    _: KW_ONLY
    sort: str = ""
    """The heading to sort by, after a minus for largest first."""
    min_step: str = ""
    """The least `$__interval`, for columns that sum over the time range."""
    width: int = 12
    empty: str = "–"  # noqa: RUF001 (Grafana also puts this in each cell that has no value)

    def build(self, scope: str) -> table.Panel:
        # Grafana merges rows only where all their labels agree.
        by = ", ".join(self.labels.split())
        queries = [
            _query(f"max by ({by}) ({c.expression})", scope, instant=True) for c in self.columns
        ]
        panel = self._framed(table.Panel(), [q.format(PromQueryFormat.TABLE) for q in queries])
        panel.with_transformation(model.DataTransformerConfig("merge", options={}))
        panel.with_transformation(model.DataTransformerConfig("organize", options=self._layout()))
        for heading, properties in self._overrides().items():
            panel.override_by_name(heading, properties)
        if self.sort:
            order = common.TableSortByFieldState().display_name(self.sort.lstrip("-"))
            panel.sort_by([order.desc(self.sort.startswith("-"))])
        if self.min_step:
            panel.interval(self.min_step).max_data_points(2000)
        return panel.filterable(True).cell_options(options.TableAutoCellOptions())

    def _layout(self) -> dict[str, object]:
        letters = ascii_uppercase[: len(self.columns)]
        fields = [f"Value #{letter}" for letter in letters] if len(letters) > 1 else ["Value"]
        values = dict(zip(fields, self.columns, strict=True))
        headings = {
            label: _HEADINGS.get(label, label.replace("_", " ").capitalize())
            for label in self.labels.split()
        } | {field: column.heading for field, column in values.items() if column.style}
        hidden = ["Time", *(field for field in values if field not in headings)]
        return {
            "excludeByName": dict.fromkeys(hidden, True),
            "indexByName": {field: index for index, field in enumerate(headings)},
            "renameByName": headings,
        }

    def _overrides(self) -> dict[str, list[model.DynamicConfigValue]]:
        overrides = {c.heading: c.properties() for c in self.columns if c.style}
        labels = self.labels.split()
        if "instance" in labels:
            overrides["Node"] = [model.DynamicConfigValue("links", [links.ROW_NODE._asdict()])]
            if "gpu" in labels:
                overrides["GPU"] = [model.DynamicConfigValue("links", [links.ROW_GPU._asdict()])]
        return overrides
