"""The few kinds of panel that the dashboards are made of."""

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.common import DataSourceRef

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
NODE_LINK = "/d/gpunode-node?var-instance=${__data.fields.instance}&${datasource:queryparam}&${__url_time_range}"
GOOD, DOUBTFUL, BAD, UNKNOWN = "green", "orange", "red", "#808080"


def query_variable(name, label, query):
    """Returns a variable whose choices come from a query, and follow the time range."""
    variable = dashboard.QueryVariable(name).label(label).datasource(SOURCE).query(query)
    return variable.sort(model.VariableSort.ALPHABETICAL_ASC).refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def board(name, title, description, variables):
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
    for variable in variables:
        built.with_variable(variable)
    return built


def _panel(kind, title, description, width, height):
    return kind.Panel().title(title).description(description).datasource(SOURCE).span(width).height(height)


def _query(expression, letter="A"):
    return prometheus.Dataquery().expr(expression).ref_id(letter).datasource(SOURCE)


def _colours(red_from):
    steps = [model.Threshold(color="text")]
    if red_from is not None:
        steps.append(model.Threshold(red_from, BAD))
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def number(title, description, expression, unit="none", *, red_from=None, width=4):
    panel = _panel(stat, title, description, width, 4).unit(unit).thresholds(_colours(red_from))
    panel.color_scheme(dashboard.FieldColor().mode("thresholds"))
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
    return panel.with_target(_query(expression).instant())


def graph(title, description, unit, queries, *, width=12):
    """`queries` maps each legend to its expression."""
    panel = _panel(timeseries, title, description, width, 8).unit(unit).min(0)
    panel.legend(common.VizLegendOptions().show_legend(True).display_mode("list").placement("bottom"))
    for letter, (legend, expression) in zip("ABCDEF", queries.items(), strict=False):
        panel.with_target(_query(expression, letter).legend_format(legend).range())
    return panel


def _properties(values):
    return [model.DynamicConfigValue(name, value) for name, value in values.items()]


def _table(title, description, expression, unit, width, height):
    """A panel's own unit would turn its text into numbers too, and its text for no data would fill each empty cell."""
    panel = _panel(table, title, description, width, height)
    panel.override_by_field_type("number", _properties({"unit": unit}))
    panel.override_by_field_type("string", _properties({"unit": "string", "noValue": "-"}))
    return panel.with_target(_query(expression).instant().format("table"))


def coloured(words):
    """The properties of a column of verdicts. `words` maps each value to its text and its colour."""
    results = {str(value): model.ValueMappingResult(text, colour) for value, (text, colour) in words.items()}
    cells = {"type": "color-background", "mode": "basic"}
    return {"mappings": [model.ValueMap(options=results)], "custom.cellOptions": cells, "custom.width": 80}


def links_to(title, url):
    """Returns the properties of a column whose cells are links."""
    return {"links": [{"title": title, "url": url}]}


def sentences(by_value, by_pattern):
    """The properties of a column that shows a sentence for each value, or else that of the first pattern to match."""
    mappings = [model.ValueMap(options={value: model.ValueMappingResult(text) for value, text in by_value.items()})]
    for pattern, text in by_pattern.items():
        mappings.append(model.RegexMap(model.DashboardRegexMapOptions(pattern, model.ValueMappingResult(text))))
    return {"mappings": mappings, "custom.wrapText": True, "custom.minWidth": 260}


def rows(
    title, description, expression, *, value="", unit="none", when_empty="", columns=None, sort=(), width=12, height=8
):
    """A row for each series. `value` names the value's column, and without it the value is hidden.

    `columns` maps a column's name to its properties, in the order shown. `sort` names fields as the query does, with
    "-" before one that descends. A label that starts with "sort_" is hidden.
    """
    columns = columns or {}
    panel = _table(title, description, expression, unit, width, height).no_value(when_empty)
    # Grafana sorts by one field at a time, and keeps the order of ties.
    for field in reversed(sort):
        order = {"field": field.removeprefix("-"), "desc": field.startswith("-")}
        panel.with_transformation(model.DataTransformerConfig("sortBy", options={"sort": [order]}))
    hidden = ["Time", "__name__", "job", *(field for field in sort if field.startswith("sort_"))]
    if not value:
        hidden.append("Value")
    fields = {name: "Value" if name == value else name.replace(" ", "_") for name in columns}
    layout = {
        "excludeByName": dict.fromkeys(hidden, True),
        "indexByName": {field: place for place, field in enumerate(fields.values())},
        "renameByName": {"Value": value} | {field: name for name, field in fields.items() if field != name},
    }
    panel.with_transformation(model.DataTransformerConfig("organize", options=layout))
    for name, properties in columns.items():
        if properties:
            panel.override_by_name(name, _properties(properties))
    return panel.override_by_name("instance", _properties(links_to("Open the node", NODE_LINK)))


def matrix(title, description, expression, unit):
    options = {"rowField": "gpu", "columnField": "peer", "valueField": "Value"}
    panel = _table(title, description, expression, unit, 24, 10)
    return panel.with_transformation(model.DataTransformerConfig("groupingToMatrix", options=options))
