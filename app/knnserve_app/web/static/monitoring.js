// The Monitoring section: the drift report of the server's recent samples.

import { fetchJson, RequestError } from "./api-client.js";
import { createHtml, getById, renderCaption, renderName } from "./dom.js";
import { formatNumber, formatPercent } from "./numbers.js";

const TIME_UNITS = [["day", 86_400], ["hour", 3_600], ["minute", 60], ["second", 1]];

// Identifies the latest request, so that a slow response cannot overwrite a newer one.
let latestRequestId = 0;

const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Format `seconds` in the largest unit that divides it, as in "the last hour" or "the last 90 minutes". */
function formatWindow(seconds) {
  const [unit, unitSeconds] = TIME_UNITS.find(([, length]) => seconds % length === 0);
  return `the last ${seconds === unitSeconds ? unit : formatCount(seconds / unitSeconds, unit)}`;
}

function renderRejectionRow({ name, fraction, below_range: belowRange, above_range: aboveRange, other }) {
  const texts = [formatPercent(fraction), ...[belowRange, aboveRange, other].map((count) => formatNumber(count))];
  const cells = texts.map((text) => createHtml("td", { class: "numeric" }, text));
  return createHtml("tr", {}, createHtml("th", { scope: "row" }, renderName(name)), cells);
}

function renderRejections({ rows, features }) {
  const label = "Invalid values by feature";
  const headers = ["Invalid", "Too low", "Too high", "Other"].map((title) => createHtml("th", { class: "numeric" }, title));
  const table = createHtml(
    "table",
    { "aria-label": label },
    createHtml("thead", {}, createHtml("tr", {}, createHtml("th", {}, "Feature"), headers)),
    createHtml("tbody", {}, features.map(renderRejectionRow)),
  );
  return createHtml(
    "div",
    { id: "rejections" },
    createHtml("h3", {}, "Rejected samples"),
    renderCaption(
      `${formatCount(rows, "sample")} got no prediction. `,
      "“Other” counts missing, unknown and malformed values. The counts of a rejected batch are estimates.",
    ),
    createHtml("div", { class: "scroll", tabindex: 0, role: "group", "aria-label": label }, table),
  );
}

function renderReport({ rows, rejected, html }) {
  if (rows + rejected.rows === 0) {
    return [createHtml("p", { class: "notice info" }, "No samples yet. Requests from this page are not counted.")];
  }
  const report = createHtml("div");
  // The server's templates escape all user data in this markup.
  report.innerHTML = html;
  // A refresh keeps the list of the other features expanded.
  report.querySelector("details")?.toggleAttribute("open", getById("monitoring-report").querySelector("details[open]") !== null);
  if (rejected.rows) report.append(renderRejections(rejected));
  return [report];
}

function showContent(status, content) {
  getById("monitoring-status").textContent = status;
  getById("monitoring-report").replaceChildren(...content);
  getById("monitoring").removeAttribute("aria-busy");
}

/** Remove the report, and ignore the response to any request in flight. */
export function clearMonitoring() {
  latestRequestId++;
  showContent("", []);
}

/** Fetch and display the report, if the server monitors `model`. Return the version that it describes. */
export async function refreshMonitoring(model) {
  getById("monitoring").hidden = getById("monitoring-link").hidden = !model.has_monitoring;
  if (!model.has_monitoring) return null;
  const requestId = ++latestRequestId;
  getById("monitoring").setAttribute("aria-busy", "true");
  try {
    const { body, version } = await fetchJson("page/monitoring");
    if (requestId !== latestRequestId) return null;
    const time = new Date().toLocaleTimeString();
    showContent(`Requests to version ${version} in ${formatWindow(body.window_seconds)}, as of ${time}.`, renderReport(body));
    return version;
  } catch (error) {
    if (!(error instanceof RequestError)) throw error;
    const notice = createHtml("p", { class: "notice", role: "alert" }, `No drift report. ${error.message}`);
    if (requestId === latestRequestId) showContent("", [notice]);
    return null;
  }
}
