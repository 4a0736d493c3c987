"""The kinds of panel and query that Flotilla's dashboards are made of."""

from collections.abc import Mapping

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as dashboard_models
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Row = list[timeseries.Panel | stat.Panel | heatmap.Panel]

SOURCE = dashboard_models.DataSourceRef(type_val="prometheus", uid="${datasource}")
IN_NAMESPACE = 'namespace=~"$namespace"'
OF_MODEL = f'{IN_NAMESPACE}, model=~"$model"'


def rate(metric: str, by: str = "model", where: str = OF_MODEL) -> str:
    return f"sum by ({by}) (rate({metric}{{{where}}}[$__rate_interval]))"


def total(metric: str, by: str = "model", where: str = OF_MODEL) -> str:
    return f"sum by ({by}) ({metric}{{{where}}})"


def ratio(part: str, whole: str) -> str:
    """Zero, not a gap, while there is nothing to divide by."""
    return f"{part} / clamp_min({whole}, 1e-9)"


def quantile(share: float, histogram: str, by: str = "model") -> str:
    return f"histogram_quantile({share}, {rate(f'{histogram}_bucket', f'le, {by}')})"


def percentiles(histogram: str) -> dict[str, str]:
    return {f"{{{{model}}}} p{percent}": quantile(percent / 100, histogram) for percent in (50, 95, 99)}


def graph(title: str, description: str, unit: str, queries: Mapping[str, str], width: int = 8) -> timeseries.Panel:
    """Lines over time. `queries` maps each legend to its PromQL."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(common_models.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(common_models.TooltipDisplayMode.MULTI)
    panel = timeseries.Panel().title(title).description(description).datasource(SOURCE).span(width).height(8)
    panel.unit(unit).min(0).fill_opacity(8).show_points(common_models.VisibilityMode.NEVER)
    panel.legend(legend.placement(common_models.LegendPlacement.BOTTOM))
    panel.tooltip(tooltip.sort(common_models.SortOrder.DESCENDING))
    for index, (name, expression) in enumerate(queries.items()):
        panel.with_target(_query(expression, index).legend_format(name))
    return panel


def figure(title: str, description: str, unit: str, expression: str, width: int = 4) -> stat.Panel:
    """One number, as it is now."""
    panel = stat.Panel().title(title).description(description).datasource(SOURCE).span(width).height(4).unit(unit)
    panel.color_mode(common_models.BigValueColorMode.NONE).reduce_options(common.ReduceDataOptions().calcs(["last"]))
    return panel.with_target(_query(expression))


def heat_map(title: str, description: str, unit: str, expression: str, legend: str, width: int = 8) -> heatmap.Panel:
    """A row of cells for each series. With the legend `{{le}}` they are a histogram's buckets."""
    query = _query(expression).legend_format(legend)
    if legend == "{{le}}":
        query.format(PromQueryFormat.HEATMAP)
    panel = heatmap.Panel().title(title).description(description).datasource(SOURCE).span(width).height(8)
    panel.color(heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Blues").steps(64))
    return panel.calculate(False).y_axis(heatmap.YAxisConfig().unit(unit)).with_target(query)


def board(name: str, description: str, rows: Mapping[str, Row]) -> dashboard_models.Dashboard:
    built = dashboard.Dashboard(f"Flotilla: {name}").uid(f"flotilla-{name}").description(description).tags(["flotilla"])
    built.refresh("10s").time("now-30m", "now").tooltip(dashboard_models.DashboardCursorSync.CROSSHAIR)
    others = dashboard.DashboardLink("Flotilla").type(dashboard_models.DashboardLinkType.DASHBOARDS)
    built.link(others.tags(["flotilla"]).include_vars(True).keep_time(True))
    built.with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    built.with_variable(_choice("namespace", "flotilla_build_info"))
    built.with_variable(_choice("model", f"flotilla_router_replicas{{{IN_NAMESPACE}}}"))
    for title, panels in rows.items():
        built.with_row(dashboard.Row(title))
        for panel in panels:
            built.with_panel(panel)
    result = built.build()
    for number, placed in enumerate(result.panels or [], start=1):
        placed.id_val = number
    return result


def _query(expression: str, index: int = 0) -> prometheus.Dataquery:
    return prometheus.Dataquery().expr(expression).ref_id(chr(ord("A") + index)).datasource(SOURCE)


def _choice(label: str, series: str) -> dashboard.QueryVariable:
    """Its All matches a series without the label too, as outside Kubernetes."""
    variable = dashboard.QueryVariable(label).label(label.title()).datasource(SOURCE)
    variable.query(f"label_values({series}, {label})").refresh(dashboard_models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    variable.current(dashboard_models.VariableOption(text="All", value="$__all", selected=True))
    return variable.multi(True).include_all(True).all_value(".*").sort(dashboard_models.VariableSort.ALPHABETICAL_ASC)
