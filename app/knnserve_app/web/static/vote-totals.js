// The totals of the vote, split between the listed neighbors and the other rows that vote.

import { createHtml, renderCaption } from "./dom.js";
import { renderClassLabel } from "./neighbor-table.js";
import { computeSum, formatNumber, formatPercent } from "./numbers.js";

const MAX_DISPLAYED_CLASSES = 6;

/** Render one table row with the sums of `votes`, which are entries of a response's `votes`. */
function renderTotalsRow(title, votes) {
  const [count, listedWeight, weight] = ["count", "listed_weight", "weight"].map((key) => computeSum(votes.map((vote) => vote[key])));
  const texts = [formatNumber(count), ...[listedWeight, weight - listedWeight, weight].map(formatPercent)];
  const cells = texts.map((text) => createHtml("td", { class: "numeric" }, text));
  return createHtml("tr", {}, createHtml("th", { scope: "row" }, title), cells);
}

function renderTotalsTable(model, votesByLabel, palette) {
  const votes = Object.entries(votesByLabel)
    .map(([label, vote]) => ({ label, ...vote }))
    .filter(({ count }) => count > 0)
    .sort((a, b) => b.weight - a.weight);
  const omitted = votes.slice(MAX_DISPLAYED_CLASSES);
  const headers = ["Rows", "Listed", "Unlisted", "Total"].map((title) => createHtml("th", { class: "numeric" }, title));
  return createHtml(
    "table",
    { id: "votes", "aria-label": "Vote by class" },
    createHtml("thead", {}, createHtml("tr", {}, createHtml("th", {}, "Vote by class"), headers)),
    createHtml(
      "tbody",
      {},
      votes.slice(0, MAX_DISPLAYED_CLASSES).map((vote) => renderTotalsRow(renderClassLabel(model, vote.label, palette), [vote])),
      omitted.length > 0 && renderTotalsRow(`${omitted.length} more`, omitted),
    ),
    createHtml("tfoot", {}, renderTotalsRow("All classes", votes)),
  );
}

/** Render the totals of a /neighbors response that lists at least one row. */
export function renderVoteTotals(model, { votes, listed_weight: listedWeight, neighbors }, palette) {
  const caption = renderCaption(
    `The model uses ${model.k} ${model.k === 1 ? "neighbour" : "neighbours"}, plus ties. `,
    neighbors.length === 1 ? "The listed row has " : `The ${neighbors.length} listed rows have `,
    `${formatPercent(listedWeight)} of the vote.`,
  );
  return votes ? [renderTotalsTable(model, votes, palette), caption] : [caption];
}
