// Reads panels and Prometheus's answers as JSON on stdin, and prints what Grafana's own code makes of them.
const {window} = new (require('jsdom').JSDOM)('', {url: 'http://localhost/', pretendToBeVisual: true});
for (const name of ['document', 'navigator', 'localStorage', 'HTMLElement', 'Element', 'CustomEvent']) {
  Object.defineProperty(globalThis, name, {value: window[name]});
}
Object.assign(globalThis, {window, dispatchEvent() {}, devicePixelRatio: 1});
window.matchMedia = globalThis.matchMedia = () => ({addEventListener() {}, removeEventListener() {}});
const grafana = require('@grafana/data');
const {lastValueFrom} = require('rxjs');

// Grafana's application fills these two registries, and is not on npm.
grafana.standardTransformersRegistry.setInit(() =>
  Object.values(grafana.standardTransformers)
    .filter((transformer, index, all) => all.indexOf(transformer) === index)
    .map((transformer) => ({id: transformer.id, name: transformer.name, transformation: async () => transformer})));
const PROPERTIES = [
  'unit', 'min', 'noValue', 'color', 'thresholds', 'mappings', 'links',
  'custom.cellOptions', 'custom.width', 'custom.minWidth', 'custom.wrapText', 'custom.hidden',
];
const fieldConfigRegistry = new grafana.FieldConfigOptionsRegistry(() => PROPERTIES.map((id) => ({
  id,
  name: id,
  path: id.replace('custom.', ''),
  isCustom: id.startsWith('custom.'),
  process: grafana.identityOverrideProcessor,
  shouldApply: () => true,
})));
const context = {theme: grafana.createTheme(), timeZone: 'utc', replaceVariables: (text) => text, fieldConfigRegistry};

// The next two stand in for the Prometheus data source, half of which runs in Grafana's server.
function tableFrames({series}) {
  if (!series.length) return [];
  const labels = [...new Set(series.flatMap(([names]) => Object.keys(names)))].sort();
  return [grafana.createDataFrame({fields: [
    {name: 'Time', type: 'time', values: series.map(() => Date.now())},
    ...labels.map((name) => ({name, type: 'string', values: series.map(([names]) => names[name] ?? '')})),
    {name: 'Value', type: 'number', values: series.map(([, value]) => Number(value))},
  ]})];
}

function seriesFrames({series, legendFormat = ''}) {
  return series.map(([labels, value]) => {
    const displayNameFromDS = legendFormat.replace(/\{\{(\w+)\}\}/g, (_, name) => labels[name] ?? '');
    return grafana.createDataFrame({fields: [
      {name: 'Time', type: 'time', values: [Date.now()]},
      {name: 'Value', type: 'number', values: [Number(value)], labels, config: {displayNameFromDS}},
    ]});
  });
}

function cell(display, isColoured) {
  return {text: grafana.formattedValueToString(display), colour: isColoured ? display.color : null};
}

// Rows of cells by column. A graph is one row with a column for each legend, and a number is one cell.
async function show(panel) {
  const {fieldConfig} = panel;
  for (const {id} of fieldConfig.overrides.flatMap((override) => override.properties)) fieldConfigRegistry.get(id);
  const answers = panel.targets.flatMap((target) => (target.format === 'table' ? tableFrames : seriesFrames)(target));
  const transformed = await lastValueFrom(grafana.transformDataFrame(panel.transformations ?? [], answers));
  const data = grafana.applyFieldOverrides({...context, fieldConfig, data: transformed});
  if (!data.length) return [];
  if (panel.type === 'stat') {
    const {reduceOptions} = panel.options;
    return grafana.getFieldDisplayValues({...context, fieldConfig, reduceOptions, data})
      .map(({display}) => [[panel.title, cell(display, true)]]);
  }
  const name = (field, frame) => grafana.getFieldDisplayName(field, frame, data);
  if (panel.type === 'timeseries') {
    return [data.map((frame) => {
      const [, field] = frame.fields;
      return [name(field, frame), cell(field.display(field.values[0]), false)];
    })];
  }
  const [frame] = data;
  return Array.from({length: frame.length}, (_, row) => frame.fields.map((field) => {
    const isColoured = field.config.custom?.cellOptions?.type.startsWith('color-');
    return [name(field, frame), cell(field.display(field.values[row]), isColoured)];
  }));
}

Promise.all(JSON.parse(require('fs').readFileSync(0, 'utf8')).map(show))
  .then((shown) => process.stdout.write(JSON.stringify(shown), () => process.exit()));
