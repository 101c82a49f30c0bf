// The neighbors panel: the filter controls, the totals of the vote and the list of neighbors.

import { fetchFromSameModel } from "./api-client.js";
import { createHtml, renderName } from "./dom.js";
import { buildFilterQuery, getFilteredColumns, renderFilterBar } from "./neighbor-filter.js";
import { renderNeighborTable, renderValue } from "./neighbor-table.js";
import { renderVoteTotals } from "./vote-totals.js";

const renderWarning = (message) => createHtml("p", { id: "filtered", class: "notice" }, message);

function renderFilteredPrediction(model, { filtered_prediction: prediction }) {
  if (prediction === null) return renderWarning("No reference row matches. Remove a filter.");
  const value = model.labels.length ? renderName(model.labels[model.classes.indexOf(prediction)]) : renderValue(prediction, 6);
  return createHtml(
    "p",
    { id: "filtered", class: "notice info" },
    "Prediction from the matching rows only: ",
    createHtml("b", {}, value),
    ". The main prediction is unchanged.",
  );
}

/**
 * Render the panel, which requests another list when a filter or the list's length changes.
 * @param {object} defaultResult The response of /neighbors without query parameters.
 * @param {(features: object) => void} onSelectRow Called with the features of a selected row.
 */
export function renderNeighborPanel(model, sample, defaultResult, palette, onSelectRow) {
  const defaultCount = defaultResult.neighbors.length;
  const heading = createHtml("h3");
  const totals = createHtml("div");
  const lengthButton = createHtml("button", { id: "list-length", hidden: "" });
  const rows = createHtml("div");
  const neighborList = createHtml("div", { id: "neighbor-list" }, totals, lengthButton, rows);
  let listsAllNeighbors = false;
  let latestRequestId = 0;

  function showResult({ body, errorMessage }) {
    const neighbors = body?.neighbors ?? [];
    const isFiltered = body?.filtered_prediction !== undefined;
    const qualifier = isFiltered ? "nearest matching" : "nearest";
    heading.textContent = neighbors.length === 1 ? `The ${qualifier} row` : `The ${neighbors.length || ""} ${qualifier} rows`;
    totals.replaceChildren();
    rows.replaceChildren();
    if (errorMessage) totals.append(renderWarning(errorMessage));
    if (isFiltered) totals.append(renderFilteredPrediction(model, body));
    if (neighbors.length) {
      totals.append(...renderVoteTotals(model, body, palette));
      rows.append(...renderNeighborTable(model, sample, neighbors, palette, onSelectRow, getFilteredColumns()));
    }
    lengthButton.textContent = listsAllNeighbors ? `List only the nearest ${defaultCount}` : `List all ${model.k} neighbours`;
    lengthButton.hidden = !listsAllNeighbors && (model.k <= defaultCount || neighbors.length < defaultCount);
    neighborList.removeAttribute("aria-busy");
  }

  async function refreshNeighbors() {
    const requestId = ++latestRequestId;
    const query = buildFilterQuery(model);
    if (listsAllNeighbors) query.set("k", model.k);
    if (!String(query)) return showResult({ body: defaultResult });
    neighborList.setAttribute("aria-busy", true);
    const response = await fetchFromSameModel(model, `neighbors?${query}`, sample);
    if (requestId === latestRequestId) showResult(response);
  }

  lengthButton.addEventListener("click", () => {
    listsAllNeighbors = !listsAllNeighbors;
    refreshNeighbors();
  });
  const filterBar = renderFilterBar(model, sample, refreshNeighbors);
  refreshNeighbors();
  return createHtml("div", {}, heading, filterBar, neighborList);
}
