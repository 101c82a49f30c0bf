// Entry point of the model page. Loads the model summary and handles form submissions.

import { fetchFromSameModel, fetchJson, keyEvents, RequestError, showFatalError } from "./api-client.js";
import { initializeCorrectionForm, showCorrectionForm } from "./correction.js";
import { createHtml, getById, renderChips } from "./dom.js";
import { renderEmbeddingPlot } from "./embedding-plot.js";
import { renderExplanation } from "./explanation.js";
import * as form from "./form.js";
import { clearMonitoring, refreshMonitoring } from "./monitoring.js";
import { renderNeighborPanel } from "./neighbor-panel.js";
import { createClassPalette, createQuantilePalette } from "./palette.js";
import { renderPrediction } from "./prediction.js";
import { isSameValue } from "./vectors.js";

const MAX_RELOADS = 3;

let model;
// Identifies the latest prediction, so that a slow response cannot overwrite a newer one.
let latestRequestId = 0;

const getState = () => getById("prediction-panel").dataset.state;

/**
 * Set the panel's state, which page.css uses. "reset" follows a model reload that changed field values.
 * @param {"loading"|"explaining"|"complete"|"edited"|"rejected"|"reset"} state
 */
function setState(state) {
  getById("prediction-panel").dataset.state = state;
}

/** Set `state` if the form still contains `sample`, and "edited" otherwise. */
function setStateUnlessEdited(state, sample) {
  setState(isSameValue(sample, form.getSample()) ? state : "edited");
}

/** Fetch and display the current model. Return the names of the reset and removed form fields. */
async function loadModel() {
  model = (await fetchJson("page/summary")).body;
  document.title = `${model.name} · knnserve`;
  // The server's templates escape all user data in this markup.
  getById("overview").innerHTML = model.overview;
  getById("details").innerHTML = model.details;
  getById("index-link").hidden = !model.has_index;
  document.querySelector("main").hidden = false;
  refreshMonitoring(model).catch(showFatalError);
  return form.buildFields(model.features);
}

/** Refetch the summary if `labels` differ from the model's. Writes to /rows change the classes, but not the version. */
async function refreshClasses(labels) {
  if (labels.length === model.labels.length && labels.every((label) => model.labels.includes(label))) return;
  const summary = (await fetchJson("page/summary")).body;
  if (summary.version === model.version) model = summary;
}

function showReloadNotice({ resetNames, removedNames }) {
  const instruction = createHtml("b", {}, "Check the fields that were reset to their defaults, then predict again: ");
  const notice = createHtml(
    "div",
    { class: resetNames.length ? "notice" : "notice info", tabindex: -1 },
    createHtml("p", {}, `The model was replaced. This page now shows version ${model.version}.`),
    removedNames.length > 0 && createHtml("p", { id: "dropped" }, "Removed features: ", renderChips(removedNames)),
    resetNames.length > 0 && createHtml("p", { id: "reset" }, instruction, renderChips(resetNames)),
  );
  getById("reload-notice").replaceChildren(notice);
  // Moving the focus out of the form prevents a second Enter from dismissing the notice unread.
  if (resetNames.length) notice.focus();
}

/** Return the response of /neighbors as `body`, or the failure as `error`, with the model `version`. */
async function fetchPrediction(sample) {
  try {
    return await fetchJson("neighbors", sample);
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    return { error, version: error.version };
  }
}

function showResults(sample, result, probaResponse, palette) {
  const renderPlaceholder = (text) => createHtml("p", { class: "muted pending" }, text);
  const panels = [
    renderNeighborPanel(model, sample, result, palette, submitRow),
    model.exposes_rows && createHtml("div", { id: "plot-panel" }, renderPlaceholder("Loading the embedding plot…")),
  ];
  getById("prediction-result").replaceChildren(renderPrediction(model, result, probaResponse, palette));
  getById("explanation").replaceChildren(renderPlaceholder("Computing the explanation…"));
  getById("neighbor-panels").replaceChildren(...panels.filter(Boolean));
  showCorrectionForm(model, sample);
}

/** Return the embedding plot, or a notice if the request fails. */
async function loadEmbeddingPlot(sample, classPalette) {
  const { body, errorMessage } = await fetchFromSameModel(model, "page/map", sample);
  if (errorMessage) return [createHtml("p", { class: "notice" }, `No embedding plot. ${errorMessage}`)];
  const palette = classPalette ?? createQuantilePalette(body.rows.map(([, , target]) => target));
  return [renderEmbeddingPlot(model, body, palette)];
}

/** Return the explanation panels, or a notice if the request fails. */
async function loadExplanation(sample, palette) {
  const { body, errorMessage } = await fetchFromSameModel(model, "explain", sample);
  if (errorMessage) return [createHtml("p", { class: "notice" }, `No explanation. ${errorMessage}`)];
  return renderExplanation(model, sample, body, palette, submitRow);
}

function clearResults() {
  for (const result of document.querySelectorAll(".result")) result.replaceChildren();
}

/** Send the form's sample and display the results. Reload the model first if its version has changed. */
async function runPrediction({ isUserInitiated = false, reloadCount = 0 } = {}) {
  const requestId = ++latestRequestId;
  const sample = form.getSample();
  setState("loading");
  const { body: result, error, version } = await fetchPrediction(sample);
  // The requests are sequential, so that an invalid sample is rejected only once.
  const probaResponse = result?.votes && (await fetchFromSameModel(model, "proba", sample));
  if (version === model.version && probaResponse?.body) await refreshClasses(Object.keys(probaResponse.body.probabilities));
  if (requestId !== latestRequestId) return;
  if ([version, probaResponse?.version].some((actual) => actual && actual !== model.version)) {
    clearResults();
    // During a rolling update, replicas can serve different versions for a long time.
    if (reloadCount === MAX_RELOADS) throw new Error("The model version changed repeatedly. Try again shortly.");
    const formChanges = await loadModel();
    // Invalidate any prediction that was started with the previous form during the reload.
    latestRequestId++;
    showReloadNotice(formChanges);
    if (formChanges.resetNames.length) return setState("reset");
    return runPrediction({ isUserInitiated, reloadCount: reloadCount + 1 });
  }
  form.showErrors(error?.detail ?? [], sample);
  if (error) {
    clearResults();
    // On a narrow screen this message can be far below the field that submitted the form.
    if (isUserInitiated && getById("form-error").textContent) getById("form-error").scrollIntoView({ block: "nearest" });
    return setState("rejected");
  }
  const palette = result.votes && createClassPalette(model, result);
  showResults(sample, result, probaResponse, palette);
  setStateUnlessEdited("explaining", sample);
  // On a narrow screen the prediction is below the form.
  if (isUserInitiated && getState() === "explaining") getById("prediction-result").scrollIntoView({ block: "nearest" });
  // These panels are slower than the prediction and can fail separately, so they are requested after it is displayed.
  async function fillPanel(id, loadContent) {
    const content = await loadContent(sample, palette);
    if (requestId === latestRequestId) getById(id).replaceChildren(...content);
  }
  await Promise.all([model.exposes_rows && fillPanel("plot-panel", loadEmbeddingPlot), fillPanel("explanation", loadExplanation)]);
  if (requestId === latestRequestId) setStateUnlessEdited("complete", sample);
}

function submitForm() {
  getById("reload-notice").replaceChildren();
  runPrediction({ isUserInitiated: true }).catch(showFatalError);
}

/** Copy a reference row's `features` into the form and submit it. */
function submitRow(features) {
  form.setSample(features);
  getById("sample").querySelector(".primary").focus();
  submitForm();
}

/** Refresh the Monitoring section, and then the rest of the page if the model was replaced. */
async function refreshMonitoringAndModel() {
  const version = await refreshMonitoring(model);
  if (version && version !== model.version) await runPrediction();
}

getById("sample").addEventListener("submit", (event) => {
  event.preventDefault();
  submitForm();
});
getById("restore-defaults").addEventListener("click", () => {
  form.restoreDefaults();
  submitForm();
});
getById("fields").addEventListener("input", () => {
  getById("form-error").textContent = "";
  setState("edited");
});
getById("filter").addEventListener("input", (event) => form.filterFields(event.target.value));
getById("refresh-monitoring").addEventListener("click", () => refreshMonitoringAndModel().catch(showFatalError));
// Rows that were loaded with an API key are removed when that key is rejected.
keyEvents.addEventListener("rejected", () => {
  latestRequestId++;
  clearResults();
  clearMonitoring();
  setState("loading");
});
keyEvents.addEventListener("accepted", () => {
  if (!model) return;
  submitForm();
  refreshMonitoring(model).catch(showFatalError);
});
initializeCorrectionForm(() => model, submitForm);

loadModel().then(() => runPrediction()).catch(showFatalError);
