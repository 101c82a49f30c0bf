// HTTP client for the server's API. Prompts for the API key after a 401 response.

import { createHtml, getById } from "./dom.js";

const SLOW_NOTICE_DELAY_SECONDS = 3;
export const TIMEOUT_SECONDS = 30;
// The statuses with which a proxy reports that it cannot reach the server.
const UNAVAILABLE_STATUSES = [502, 503, 504];
/** The samples that a person tries on a page are not production traffic. */
export const DRIFT_EXCLUSION_HEADERS = { "X-Exclude-From-Drift": "true" };

// The key is stored only in this variable, so it is discarded when the page closes.
let apiKey = null;
// The promise of the open key prompt, which concurrent requests share.
let pendingPrompt = null;

/** Dispatches "rejected" when the key prompt opens, and "accepted" when it closes. */
export const keyEvents = new EventTarget();

export const getApiKey = () => apiKey;

/** Convert `text` to a header value, which is a byte string. The server compares keys as UTF-8. */
export const encodeKey = (text) => String.fromCharCode(...new TextEncoder().encode(text.trim()));

/** A failed request. `status` is 0 if no response arrived. `detail` lists errors in FastAPI's format. */
export class RequestError extends Error {
  constructor(status, detail) {
    super(detail.map((entry) => formatSentence(entry.msg)).join(" "));
    this.status = status;
    this.detail = detail;
  }
}

/** Capitalize `text`, and append a period unless it ends with a period or a question mark. */
export const formatSentence = (text) =>
  text.charAt(0).toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");

/**
 * GET the relative `path`, or POST `sample` to it.
 * @returns {Promise<{body: object, version: ?string}>} The parsed response and the model version.
 * @throws {RequestError} If the request fails with any status other than 401.
 */
export async function fetchJson(path, sample) {
  for (;;) {
    const sentKey = apiKey;
    const previousDialog = getById("dialog").firstChild;
    const { response, body } = await sendRequest(path, sample);
    if (response.status === 401) {
      // If the key changed while the request was in flight, retry without prompting.
      if (sentKey === apiKey) {
        pendingPrompt ??= promptForApiKey(sentKey !== null);
        await pendingPrompt;
      }
      continue;
    }
    // A slow response must not close an error dialog that a later request has opened.
    if (!pendingPrompt && getById("dialog").firstChild === previousDialog) closeDialog();
    const version = response.headers.get("X-Model-Version");
    if (response.ok && body) return { body, version };
    const detail = Array.isArray(body?.detail) ? body.detail : [{ loc: [], msg: describeProxyResponse(response) }];
    throw Object.assign(new RequestError(response.status, detail), { version });
  }
}

/** Describe a response that does not have the server's JSON format. */
function describeProxyResponse({ ok, status }) {
  if (ok) return "the response is not JSON. A proxy may have sent its sign-in page. Reload this page";
  if (UNAVAILABLE_STATUSES.includes(status)) return `the server is unavailable (status ${status}). Try again shortly`;
  return `the server responded with status ${status}`;
}

function closeDialog() {
  const wasKeyPrompt = getById("key") !== null;
  getById("dialog").replaceChildren();
  if (wasKeyPrompt) keyEvents.dispatchEvent(new Event("accepted"));
}

/**
 * POST `sample` to `path`, and require the response to come from the same version as `model`.
 * @returns {Promise<{body?: object, errorMessage?: string, version?: string}>} Never rejects.
 */
export async function fetchFromSameModel(model, path, sample) {
  const { body, version, message } = await fetchJson(path, sample).catch((error) => error);
  const hasModelChanged = version && version !== model.version;
  return hasModelChanged ? { errorMessage: "The model was replaced. Predict again.", version } : { body, errorMessage: message };
}

/** Send one request with `key`, and return the response and its parsed body. Does not prompt for a key. */
export async function sendRequest(path, sample, key = apiKey) {
  const headers = key === null ? {} : { Authorization: `Bearer ${key}` };
  const postOptions = sample && { method: "POST", body: JSON.stringify(sample) };
  if (sample) Object.assign(headers, { "Content-Type": "application/json" }, DRIFT_EXCLUSION_HEADERS);
  const controller = new AbortController();
  const slowNotice = createHtml("p", { class: "slow-notice", role: "status" }, "Still waiting for the server…");
  const timers = [
    setTimeout(() => document.body.append(slowNotice), 1000 * SLOW_NOTICE_DELAY_SECONDS),
    setTimeout(() => controller.abort(), 1000 * TIMEOUT_SECONDS),
  ];
  try {
    const response = await fetch(path, { headers, cache: "no-store", signal: controller.signal, ...postOptions });
    return { response, body: parseJsonOrNull(await response.text()) };
  } catch {
    const msg = controller.signal.aborted
      ? `the request timed out after ${TIMEOUT_SECONDS} seconds. The server may be overloaded or unresponsive. Try again`
      : "the connection to the server failed. Check that it is running";
    throw new RequestError(0, [{ loc: [], msg }]);
  } finally {
    timers.forEach(clearTimeout);
    slowNotice.remove();
  }
}

/** Parse `text`, or return null if it is not JSON, such as a proxy's error page. */
function parseJsonOrNull(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

/** Show the API key form, and return a promise that resolves when it is submitted. */
function promptForApiKey(wasKeyRejected) {
  const input = createHtml("input", { id: "key", type: "password", required: "", autocomplete: "off" });
  const form = createHtml(
    "form",
    { class: "dialog" },
    createHtml("h1", {}, "This model requires an API key"),
    createHtml("p", {}, "The key is sent only to this server, and is discarded when you leave the page."),
    createHtml("label", { for: "key" }, "API key"),
    input,
    wasKeyRejected && createHtml("p", { class: "error", role: "alert" }, "The API key is invalid."),
    createHtml("button", {}, "Continue"),
  );
  getById("dialog").replaceChildren(form);
  keyEvents.dispatchEvent(new Event("rejected"));
  input.focus();
  return new Promise((resolve) => {
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      apiKey = encodeKey(input.value);
      pendingPrompt = null;
      resolve();
    });
  });
}

/** Show `error` in a dialog at the top of the page. */
export function showFatalError(error) {
  const title = error.status === 403 ? "Access to this model is forbidden" : "The model cannot be displayed";
  const content = [createHtml("h1", {}, title), createHtml("p", {}, error.message)];
  getById("dialog").replaceChildren(createHtml("div", { class: "dialog", role: "alert" }, content));
  getById("dialog").scrollIntoView();
}
