// The explanation panels: feature contributions, unusual features and the nearest row of another class.

import { createHtml, createSvg, renderCaption, renderName } from "./dom.js";
import { renderRowLink, renderValue } from "./neighbor-table.js";
import { computeSum, findDistinctPrecision, formatNumber, formatPercent } from "./numbers.js";
import { renderTokenContributions } from "./text.js";
import { isSameValue } from "./vectors.js";

const MAX_BARS = 8;
const MAX_DIFFERENCES = 5;

/** Return a signed formatter with a fixed number of decimals, chosen for `maxMagnitude`, so that values align. */
function createContributionFormatter(isProbability, maxMagnitude) {
  const decimalCount = isProbability ? 1 : Math.min(20, Math.max(0, 2 - Math.floor(Math.log10(maxMagnitude || 1))));
  const options = { minimumFractionDigits: decimalCount, maximumFractionDigits: decimalCount, signDisplay: "exceptZero" };
  return (value) => (isProbability ? 100 * value : value).toLocaleString("en-US", options).replace("-", "−");
}

/** Return a renderer of diverging bars on the scale of `values`. Positive bars have `colorClass`. */
function createBarRenderer(values, colorClass) {
  const low = Math.min(0, ...values);
  const high = Math.max(0, ...values);
  const toPercent = (length) => `${(100 * length) / (high - low || 1)}%`;
  return (value) =>
    createSvg(
      "svg",
      { class: value < 0 ? "negative" : `positive ${colorClass}`, "aria-hidden": true },
      createSvg("rect", { x: toPercent(Math.min(value, 0) - low), width: toPercent(Math.abs(value)), y: "50%", height: 14, rx: 2 }),
      createSvg("line", { x1: toPercent(-low), x2: toPercent(-low), y2: "100%" }),
    );
}

const renderContributionRow = (rowClass, title, bar, valueText) =>
  createHtml("li", { class: rowClass }, createHtml("span", {}, title), bar, createHtml("span", { class: "numeric" }, valueText));

/** Render the bar chart of `contributions`, which are [feature name, value] pairs by descending magnitude. */
function renderContributions(model, sample, { base, label, prediction }, contributions, palette) {
  const isProbability = model.labels.length > 0;
  // A single remaining feature is displayed by name, since its aggregate would also need one row.
  const barCount = contributions.length > MAX_BARS + 1 ? MAX_BARS : contributions.length;
  const bars = contributions.slice(0, barCount).map(([name, value]) => ({
    title: [renderName(name), " ", createHtml("span", { class: "value" }, renderValue(sample[name]))],
    value,
  }));
  const omittedValues = contributions.slice(barCount).map(([, value]) => value);
  if (omittedValues.length) {
    const title = createHtml("span", { class: "value" }, `${omittedValues.length} other features`);
    bars.push({ title, value: computeSum(omittedValues) });
  }
  const values = bars.map(({ value }) => value);
  const renderBar = createBarRenderer(values, isProbability ? palette.getColorClass(model.labels.indexOf(label)) : "color0");
  const formatContribution = createContributionFormatter(isProbability, Math.max(...values.map(Math.abs)));
  const precision = findDistinctPrecision([base, isProbability ? base : prediction], 6);
  const [baseText, outputText] = isProbability
    ? [formatPercent(base), formatPercent(Math.min(1, base + computeSum(values)))]
    : [formatNumber(base, precision), formatNumber(prediction, precision)];
  const description = isProbability
    ? ["Each feature's contribution, in percentage points, to the probability of ", createHtml("b", {}, renderName(label))]
    : "Each feature's contribution to the prediction";
  return createHtml(
    "div",
    {},
    createHtml("h3", {}, "Feature contributions"),
    createHtml(
      "ul",
      { id: "contributions" },
      renderContributionRow("total", "Base value", null, baseText),
      bars.map(({ title, value }) => renderContributionRow("contribution", title, renderBar(value), formatContribution(value))),
      renderContributionRow("total", "Your sample", null, outputText),
    ),
    renderCaption(description, " (Shapley values). They describe the model, not causal effects."),
  );
}

function renderUnusualFeatures(model, sample, { unusual, outlier }) {
  function renderFeature(name) {
    const rangeTexts = model.features.find((feature) => feature.name === name).observed_text;
    const range = rangeTexts && createHtml("span", { class: "muted" }, ` (training range ${rangeTexts.join(" to ")})`);
    return createHtml("li", {}, createHtml("b", {}, renderName(name)), " is ", renderValue(sample[name]), range);
  }
  const emptyMessage = outlier
    ? "No single feature: the sample differs from its neighbours in many features."
    : "None: the sample is not an outlier.";
  return [
    createHtml("h3", {}, "Unusual features"),
    unusual.length > 0 && createHtml("ol", { id: "unusual", class: "notice" }, unusual.map(renderFeature)),
    renderCaption(unusual.length ? "These features make the sample an outlier, largest effect first." : emptyMessage),
  ];
}

/** Render the features in which `row` differs from `sample`, in the order of `contributions`. */
function renderDifferences(sample, row, contributions) {
  const names = contributions.map(([name]) => name).filter((name) => !isSameValue(row.features[name], sample[name]));
  if (!names.length) return [renderCaption("It has the same feature values as your sample.")];
  function renderDifference(name) {
    const values = [sample[name], row.features[name]];
    const precision = findDistinctPrecision(values.filter(Number.isFinite), 7);
    const cells = values.map((value) => createHtml("td", { class: "numeric" }, renderValue(value, precision)));
    return createHtml("tr", {}, createHtml("th", { scope: "row" }, renderName(name)), cells);
  }
  const headers = ["Your sample", `Row ${row.row}`].map((title) => createHtml("th", { class: "numeric" }, title));
  return [
    createHtml(
      "table",
      {},
      createHtml("thead", {}, createHtml("tr", {}, createHtml("th", {}, "Differs in"), headers)),
      createHtml("tbody", {}, names.slice(0, MAX_DIFFERENCES).map(renderDifference)),
    ),
    names.length > MAX_DIFFERENCES && renderCaption(`It differs in ${names.length - MAX_DIFFERENCES} more, with smaller contributions.`),
  ];
}

function renderContrastRow(sample, row, contributions, onSelectRow) {
  const metadata = [...("id" in row ? [["Id", row.id]] : []), ...Object.entries(row.columns ?? {})];
  const chips = metadata.flatMap(([column, value]) => [
    createHtml("span", { class: "chip" }, renderName(column), ": ", renderValue(value && String(value))),
    " ",
  ]);
  const label = createHtml("b", {}, renderName(row.label));
  return createHtml(
    "div",
    { id: "contrast" },
    createHtml("h3", {}, "Nearest row of another class"),
    createHtml("p", {}, "Row ", renderRowLink(row, onSelectRow), " is ", label, `, at a distance of ${row.distance.toPrecision(4)}.`),
    chips.length > 0 && createHtml("p", {}, chips),
    row.features && renderDifferences(sample, row, contributions),
  );
}

/** Render the panels for `result`, a response of /explain. `onSelectRow` receives a selected row's features. */
export function renderExplanation(model, sample, result, palette, onSelectRow) {
  const contributions = Object.entries(result.contributions).sort(([, a], [, b]) => Math.abs(b) - Math.abs(a));
  const formatContribution = createContributionFormatter(model.labels.length > 0, Math.abs(contributions[0][1]));
  return [
    createHtml(
      "div",
      {},
      renderTokenContributions(sample, result.token_contributions, formatContribution),
      renderContributions(model, sample, result, contributions, palette),
    ),
    createHtml(
      "div",
      {},
      renderUnusualFeatures(model, sample, result),
      result.contrast && renderContrastRow(sample, result.contrast, contributions, onSelectRow),
    ),
  ];
}
