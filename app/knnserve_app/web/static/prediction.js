// The prediction panel: the predicted value, its uncertainty and any warnings.

import { createHtml, renderBar, renderCaption, renderChips, renderName } from "./dom.js";
import { renderMissingValues } from "./missing-values.js";
import { computeSum, findDistinctPrecision, formatNumber, formatPercent } from "./numbers.js";

const MAX_DISPLAYED_CLASSES = 6;

/** Return the classes of a /neighbors response by descending probability. Zeros are included only if all classes fit. */
export function rankClasses(model, result) {
  return model.labels
    .map((label, classIndex) => ({ label, classIndex, probability: result.votes[label].weight }))
    .filter(({ probability }) => probability > 0 || model.labels.length <= MAX_DISPLAYED_CLASSES)
    .sort((a, b) => b.probability - a.probability);
}

function renderProbabilityRow(title, probability, colorClass) {
  const percentage = createHtml("span", { class: "numeric" }, formatPercent(probability));
  return createHtml("li", {}, title, renderBar(probability, colorClass), percentage);
}

function renderDecisionThreshold([label, threshold]) {
  return createHtml(
    "p",
    { id: "decision", class: "muted" },
    "The model predicts ",
    createHtml("b", {}, renderName(label)),
    ` when its probability is at least ${threshold}.`,
  );
}

function renderProbabilities(model, result, palette) {
  const ranked = rankClasses(model, result);
  const displayed = ranked.slice(0, MAX_DISPLAYED_CLASSES);
  const omitted = ranked.slice(MAX_DISPLAYED_CLASSES);
  const omittedProbability = computeSum(omitted.map(({ probability }) => probability));
  return [
    createHtml("h3", {}, "Probabilities ", createHtml("span", { class: "muted" }, "(fractions of the vote)")),
    createHtml(
      "ul",
      { id: "probabilities" },
      displayed.map(({ label, classIndex, probability }) =>
        renderProbabilityRow(renderName(label), probability, palette.getColorClass(classIndex)),
      ),
      omitted.length > 0 && renderProbabilityRow(createHtml("span", {}, `${omitted.length} more`), omittedProbability, "other"),
    ),
    model.decision && renderDecisionThreshold(model.decision),
  ];
}

const renderCoverageCaption = (model) =>
  renderCaption(`Calibrated to contain the true target for ${formatPercent(model.coverage)} of samples from the training distribution.`);

/** Explain why the prediction set omits `labels`, although it has a less probable class. */
function renderSkippedClasses(labels) {
  return createHtml(
    "p",
    { id: "skipped-classes", class: "muted" },
    "The set omits ",
    renderChips(labels),
    "but has a less probable class. It always has the predicted class, and each other class has its own threshold, ",
    "so that a rare class is covered as often as a frequent one.",
  );
}

/** Render the prediction set of a /proba response, or the reason that the request failed. */
function renderPredictionSet(model, result, { body, errorMessage }) {
  if (errorMessage) return [createHtml("p", { class: "notice" }, `No prediction set. ${errorMessage}`)];
  const getProbability = (label) => result.votes[label].weight;
  const sortLabels = (labels) => [...labels].sort((a, b) => getProbability(b) - getProbability(a));
  const members = sortLabels(body.prediction_set);
  const skipped = model.labels.filter((label) => !members.includes(label) && getProbability(label) > getProbability(members.at(-1)));
  return [
    createHtml("h3", {}, `${formatPercent(model.coverage)} prediction set`),
    createHtml("p", { id: "prediction-set" }, renderChips(members)),
    renderCoverageCaption(model),
    skipped.length > 0 && renderSkippedClasses(sortLabels(skipped)),
  ];
}

function renderInterval(model, result, precision) {
  const bounds = result.interval.map((bound) => (bound === null ? "unbounded" : formatNumber(bound, precision)));
  return [
    createHtml("h3", {}, `${formatPercent(model.coverage)} prediction interval`),
    createHtml("p", { id: "interval" }, bounds.join(" to ")),
    renderCoverageCaption(model),
  ];
}

/** Return why the model abstains on `result`. */
function describeAbstentionReason({ min_probabilities: minProbabilities }, { outlier, label }) {
  if (outlier) return "It abstains on every outlier.";
  if (!Object.hasOwn(minProbabilities, label)) return "Its held-out rows do not support that rate for this class.";
  return `That requires a probability of at least ${formatPercent(minProbabilities[label])} for this class.`;
}

/** Render whether the model abstains at its default `max_error`. */
function renderAbstention(abstention, result) {
  const bound = `its error rate at most ${formatPercent(abstention.max_error)}`;
  const [heading, text] = result.abstain
    ? ["A person should decide.", `The model abstains, to keep ${bound}. ${describeAbstentionReason(abstention, result)}`]
    : ["This prediction can be automated.", `The model abstains on other samples to keep ${bound}, with 90% confidence.`];
  return createHtml("p", { id: "abstention", class: result.abstain ? "notice" : "notice info" }, createHtml("b", {}, heading), ` ${text}`);
}

function renderWarnings(model, { outlier, extrapolated, imputed, unknown }) {
  const renderNotice = (id, ...content) => createHtml("p", { id, class: "notice" }, ...content);
  const outlierWarning = [
    createHtml("b", {}, "This sample is an outlier."),
    " It is unlike the reference rows, so the prediction is unreliable. Check the values and their units.",
  ];
  return [
    outlier && renderNotice("outlier", outlierWarning),
    extrapolated.length > 0 && renderNotice("extrapolated", "Outside the training range: ", renderChips(extrapolated)),
    imputed.length > 0 && renderMissingValues(model, imputed),
    unknown.length > 0 && renderNotice("unknown", "Unknown category in: ", renderChips(unknown)),
  ];
}

/** Render the panel for `result`, a response of /neighbors. A classifier also needs `probaResponse`, from /proba. */
export function renderPrediction(model, result, probaResponse, palette) {
  const isClassifier = model.labels.length > 0;
  const precision = isClassifier ? 0 : findDistinctPrecision([result.prediction, ...result.interval.filter(Number.isFinite)], 6);
  const predictionText = isClassifier ? result.label : formatNumber(result.prediction, precision);
  return createHtml(
    "div",
    {},
    renderCaption("Predicted ", renderName(model.target)),
    createHtml("p", { id: "prediction", class: "headline-value" }, renderName(predictionText)),
    model.abstention && renderAbstention(model.abstention, result),
    renderWarnings(model, result),
    isClassifier ? renderProbabilities(model, result, palette) : renderInterval(model, result, precision),
    isClassifier && renderPredictionSet(model, result, probaResponse),
    createHtml("h3", {}, "Novelty"),
    renderBar(result.novelty, result.outlier ? "warning" : "other"),
    renderCaption(`More unusual than ${formatPercent(result.novelty)} of reference rows.`),
  );
}
