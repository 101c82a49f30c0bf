// "Correct this prediction": a form that posts the predicted sample and its true target to /rows.

import { encodeKey, formatSentence, getApiKey, sendRequest } from "./api-client.js";
import { createHtml, getById, renderName } from "./dom.js";
import { isSameValue } from "./vectors.js";

// The sample of the displayed prediction.
let predictedSample = null;

/** Show the form for `sample`, if the server has a row store. */
export function showCorrectionForm(model, sample) {
  const isOtherSample = !isSameValue(sample, predictedSample);
  predictedSample = sample;
  getById("correction").hidden = !model.has_row_store;
  getById("correction-target-name").replaceChildren(renderName(model.target));
  getById("correction-labels").replaceChildren(...model.labels.map((value) => createHtml("option", { value })));
  getById("correction-target").inputMode = model.labels.length ? "text" : "decimal";
  // The key that opened the page may be a write key.
  getById("correction-key-field").hidden = getById("correction-key").disabled = model.can_write;
  if (isOtherSample) {
    getById("correction-target").value = "";
    showOutcome("");
  }
}

function showOutcome(message, { isError = false, canForce = false } = {}) {
  getById("correction-outcome").textContent = message;
  getById("correction-outcome").classList.toggle("error", isError);
  getById("correction-force").hidden = !canForce;
}

/** Post the correction, display the outcome, and return whether it was saved. */
async function saveCorrection(model, isForced) {
  const row = { ...predictedSample, [model.target]: getById("correction-target").value.trim() };
  const key = model.can_write ? getApiKey() : encodeKey(getById("correction-key").value);
  const { response, body } = await sendRequest(isForced ? "rows?force=true" : "rows", row, key);
  if (response.ok && body) {
    getById("correction-target").value = "";
    showOutcome(`Saved as the reference row ${body.ids[0]}.`);
    return true;
  }
  const { type, msg = `the server responded with status ${response.status}` } = body?.detail?.[0] ?? {};
  const message = [401, 403].includes(response.status) ? "This is not a write key." : formatSentence(msg);
  const formMessage = message.replace("pass ?force=true", 'select "Save anyway"').replace(/^The request, row 0, c/, "C");
  showOutcome(formMessage, { isError: true, canForce: type === "probable_mistake" });
  return false;
}

/** Handle the form's events. `onSaved` is called after each saved correction. */
export function initializeCorrectionForm(getModel, onSaved) {
  let isSaving = false;
  getById("correction-target").addEventListener("input", () => showOutcome(""));
  getById("correction-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    // A double click would add the row twice.
    if (isSaving) return;
    isSaving = true;
    try {
      if (await saveCorrection(getModel(), event.submitter?.id === "correction-force")) onSaved();
    } catch (error) {
      showOutcome(error.message, { isError: true });
    } finally {
      isSaving = false;
    }
  });
}
