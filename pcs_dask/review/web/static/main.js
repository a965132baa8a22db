// Keys and clicks.

import { getElement, renderError } from "./render.js";
import * as review from "./review.js";

const countColumns = () => getComputedStyle(getElement("grid")).gridTemplateColumns.split(" ").length;
const moveSelection = (offset) => review.selectTile(review.getSelectedIndex() + offset);

const KEY_ACTIONS = {
  y: (event) => (event.shiftKey ? review.answerRest("yes") : review.answerSelected("yes", true)),
  n: (event) => (event.shiftKey ? review.answerRest("no") : review.answerSelected("no", true)),
  s: () => review.answerSelected("skip", true),
  u: review.undoAnswer,
  f: review.showSimilar,
  " ": review.toggleEnlarged,
  enter: () => review.showNextGrid(false),
  arrowleft: () => moveSelection(-1),
  arrowright: () => moveSelection(1),
  arrowup: () => moveSelection(-countColumns()),
  arrowdown: () => moveSelection(countColumns()),
  "[": () => review.stepConcept(-1),
  "]": () => review.stepConcept(1),
  "/": () => getElement("search").focus(),
};

const BUTTON_ACTIONS = {
  undo: review.undoAnswer,
  "rest-yes": () => review.answerRest("yes"),
  "rest-no": () => review.answerRest("no"),
  previous: review.showPreviousGrid,
  next: () => review.showNextGrid(true),
};

function handleKey(event) {
  const key = event.key?.toLowerCase();
  const isShortcut = (event.ctrlKey || event.metaKey) && !event.altKey;
  const action = isShortcut ? key === "z" && !event.shiftKey && review.undoAnswer : KEY_ACTIONS[key];
  const activatesButton = event.target.matches("button") && ["enter", " "].includes(key);
  if (!action || activatesButton || event.target.matches("input, select") || (event.altKey && !"[]".includes(key))) return;
  event.preventDefault();
  // A held key must not answer photos that the user has not seen.
  if (review.isReady() && (!event.repeat || key.startsWith("arrow"))) action(event);
}

function handleTileClick({ target, currentTarget }) {
  const [tile, action] = [target.closest(".tile"), target.closest("[data-action]")?.dataset.action];
  if (!tile) return getElement("enlarged").close();
  if (!review.isReady()) return;
  if (currentTarget.id === "grid") review.selectTile([...currentTarget.children].indexOf(tile), false);
  if (action === "enlarge") review.toggleEnlarged();
  else if (action === "similar") review.showSimilar();
  else if (action) review.answerSelected(action, false);
}

function handleButtons(container, handler) {
  container.addEventListener("click", ({ target, detail }) => {
    const button = target.closest("button");
    if (!button) return;
    if (detail) button.blur(); // After a pointer's click, Enter and Space keep their meaning for the grid.
    handler(button);
  });
}

document.addEventListener("keydown", handleKey);
for (const id of ["grid", "enlarged"]) getElement(id).addEventListener("click", handleTileClick);
for (const id of ["retrain", "accept-model"]) handleButtons(getElement(id), () => review.retrainModel(id === "accept-model"));
handleButtons(document.querySelector("footer"), ({ id }) => review.isReady() && BUTTON_ACTIONS[id]());
handleButtons(getElement("order"), review.reverseOrder);
handleButtons(getElement("views"), ({ dataset }) => review.loadGrid({ view: dataset.view }));
handleButtons(getElement("concepts"), ({ value }) => review.loadGrid({ concept: value }));
getElement("concept-select").addEventListener("change", ({ target }) => review.loadGrid({ concept: target.value }));
getElement("concept-filter").addEventListener("input", review.renderOverview);
getElement("search-form").addEventListener("submit", (event) => {
  event.preventDefault();
  review.loadGrid({ view: "search", query: getElement("search").value });
});
addEventListener("beforeunload", (event) => review.hasPendingSaves() && event.preventDefault());
review.startReview().catch((error) => renderError(error.message));
