"""The few kinds of panel that the dashboards are made of."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import DataSourceRef

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
NODE_LINK = "/d/gpunode-node?var-instance=${__data.fields.instance}&${datasource:queryparam}&${__url_time_range}"


def board(name, title, description, *, per_node):
    links = dashboard.DashboardLink("GPU nodes").type(model.DashboardLinkType.DASHBOARDS).tags(["gpunode"])
    built = (
        dashboard.Dashboard(f"GPU nodes / {title}")
        .uid(f"gpunode-{name}")
        .description(description)
        .tags(["gpunode"])
        .refresh("1m")
        .time("now-3h", "now")
        .link(links.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    if per_node:
        nodes = dashboard.QueryVariable("instance").label("Node").datasource(SOURCE)
        nodes.query("label_values(gpunode_gpus_expected, instance)").sort(model.VariableSort.ALPHABETICAL_ASC)
        built.with_variable(nodes.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED))
    return built


def _panel(kind, title, description, unit, width, height):
    return kind.Panel().title(title).description(description).unit(unit).datasource(SOURCE).span(width).height(height)


def _query(expression, letter="A"):
    return prometheus.Dataquery().expr(expression).ref_id(letter).datasource(SOURCE)


def _colours(red_from):
    steps = [model.Threshold(color="text")] + [model.Threshold(red_from, "red")] * (red_from is not None)
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def number(title, description, expression, unit="none", *, red_from=None, width=4):
    panel = _panel(stat, title, description, unit, width, 4).thresholds(_colours(red_from))
    panel.color_scheme(dashboard.FieldColor().mode("thresholds"))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.with_target(_query(expression).instant())


def graph(title, description, unit, queries, *, width=12):
    """`queries` maps each legend to its expression."""
    panel = _panel(timeseries, title, description, unit, width, 8).min(0)
    panel.legend(common.VizLegendOptions().show_legend(True).display_mode("list").placement("bottom"))
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(_query(expression, letter).legend_format(legend).range())
    return panel


def _table(title, description, expression, unit, width, height):
    panel = _panel(table, title, description, unit, width, height)
    return panel.with_target(_query(expression).instant().format("table"))


def rows(title, description, expression, *, value="", unit="none", when_empty="None", words=(), width=12, height=8):
    """A row for each series. `value` names the value's column, and `words` stand for 0, 1, 2 and so on."""
    hidden = dict.fromkeys(["Time", "__name__", "job", *["Value"] * (not value)], True)
    panel = _table(title, description, expression, unit, width, height).no_value(when_empty)
    panel.with_transformation(
        model.DataTransformerConfig("organize", options={"excludeByName": hidden, "renameByName": {"Value": value}})
    )
    if words:
        texts = {str(number): model.ValueMappingResult(text=word) for number, word in enumerate(words)}
        panel.override_by_name(value, [model.DynamicConfigValue("mappings", [model.ValueMap(options=texts)])])
    link = {"title": "Open the node", "url": NODE_LINK}
    return panel.override_by_name("instance", [model.DynamicConfigValue("links", [link])])


def matrix(title, description, expression, unit):
    options = {"rowField": "gpu", "columnField": "peer", "valueField": "Value"}
    panel = _table(title, description, expression, unit, 24, 10)
    return panel.with_transformation(model.DataTransformerConfig("groupingToMatrix", options=options))
