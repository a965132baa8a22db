// The page's state, and the actions that change it.

import { getJson, postJson } from "./api.js";
import * as render from "./render.js";
import { getElement, isQuestionView } from "./render.js";

const [POLL_MILLISECONDS, RETRY_MILLISECONDS, MAX_UNDO_STEPS] = [400, 2000, 200];
const DEFAULT_REQUEST = { view: "questions", page: 0, query: "", row: 0, lowest_first: true };
const STORAGE_KEY = location.pathname; // Row numbers are valid only with the token that the path holds.

const stored = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? {};
const undoSteps = stored.undoSteps ?? [];
let summary, grid, retryTimer;
let [selectedIndex, loadCount, pendingSaveCount, isRetraining, isLoading] = [0, 0, 0, false, true];
let saveQueue = Promise.resolve();

const listOpenTiles = () => grid.tiles.filter((tile) => !tile.value && !tile.pendingCount);
const storeSession = () => sessionStorage.setItem(STORAGE_KEY, JSON.stringify({ request: grid.request, undoSteps }));

export const getSelectedIndex = () => selectedIndex;
export const hasPendingSaves = () => pendingSaveCount > 0;
export const isReady = () => !isLoading && Boolean(grid);

export async function startReview() {
  await loadGrid(stored.request ?? {});
  const status = await getJson("retraining");
  if (status.state === "running") followRetraining(status);
}

// `changes` replace fields of the current request. A later call supersedes one that is still waiting.
export async function loadGrid(changes) {
  const count = ++loadCount;
  clearTimeout(retryTimer);
  setLoading(true);
  try {
    await saveQueue; // The next questions depend on every answer so far.
    summary = await getJson("summary");
    const request = { ...DEFAULT_REQUEST, ...grid?.request, page: 0, ...changes };
    if (!summary.concepts.some(({ name }) => name === request.concept)) request.concept = summary.concepts[0].name;
    const result = await getJson("grid", request);
    if (count !== loadCount) return;
    render.renderError("");
    if (getElement("retraining").classList.contains("done")) render.renderRetraining({ state: "idle" });
    showGrid({ request, ...result }, 0);
  } catch (error) {
    if (count !== loadCount) return;
    render.renderError(error.message);
    if (error.status === 503) retryTimer = setTimeout(loadGrid, RETRY_MILLISECONDS, changes);
  }
  setLoading(false);
}

function setLoading(value) {
  getElement("grid").ariaBusy = isLoading = value;
}

function showGrid(nextGrid, index) {
  grid = nextGrid;
  for (const tile of grid.tiles) tile.pendingCount = 0;
  getElement("grid").replaceChildren(...grid.tiles.map((tile) => render.createTile(tile, summary.has_images && "thumbnails")));
  document.querySelector("main").scrollTop = 0;
  if (!grid.tiles.length) getElement("enlarged").close();
  storeSession();
  renderOverview();
  selectTile(index, index > 0);
}

export function renderOverview() {
  render.renderSummary(summary, isRetraining);
  render.renderConcepts(summary.concepts, grid.request.concept);
  render.renderHeading(grid.request, summary);
}

function renderTiles() {
  grid.tiles.forEach((tile, index) => {
    render.updateTile(getElement("grid").children[index], tile);
    getElement("grid").children[index].classList.toggle("selected", index === selectedIndex);
  });
  if (getElement("enlarged").open) render.updateTile(getElement("enlarged").firstChild, grid.tiles[selectedIndex]);
  render.renderFooter(grid, listOpenTiles().length, undoSteps.length > 0);
}

export function selectTile(index, scrolls = true) {
  selectedIndex = Math.max(Math.min(index, grid.tiles.length - 1), 0);
  const element = getElement("grid").children[selectedIndex];
  if (getElement("enlarged").open) {
    const tile = render.createTile(grid.tiles[selectedIndex], summary.has_images && "images");
    Object.assign(tile.querySelector(".question"), { hidden: false, textContent: `Is this “${grid.request.concept}”?` });
    getElement("enlarged").replaceChildren(tile);
    tile.focus();
  } else {
    element?.focus({ preventScroll: true });
  }
  if (scrolls) element?.scrollIntoView({ block: "nearest" });
  renderTiles();
}

export function toggleEnlarged() {
  const dialog = getElement("enlarged");
  if (dialog.open) dialog.close();
  else if (grid.tiles.length) dialog.showModal();
  selectTile(selectedIndex, false);
}

// A key moves on to the next tile. A click on the pressed button removes the answer.
export function answerSelected(value, isKey) {
  const tile = grid.tiles[selectedIndex];
  if (!tile) return;
  saveAnswers([tile], !isKey && tile.value === value ? null : value);
  if (!isKey && !getElement("enlarged").open) return;
  if (selectedIndex === grid.tiles.length - 1) getElement("enlarged").close();
  selectTile(selectedIndex + 1);
}

export const answerRest = (value) => saveAnswers(listOpenTiles(), value);

// Saves go one at a time, so that they reach the disk in the order in which they were made.
function enqueueSave(save) {
  pendingSaveCount++;
  getElement("save-status").textContent = "Saving…";
  const result = saveQueue.then(save).then(
    () => true,
    (error) => render.renderError(`Not saved. ${error.message}`),
  );
  saveQueue = result.then((isSaved) => {
    if (--pendingSaveCount === 0 || !isSaved) getElement("save-status").textContent = isSaved ? "Saved" : "Not saved";
    renderTiles();
    if (isSaved && pendingSaveCount === 0) refreshSummary();
  });
  return result;
}

function saveAnswers(tiles, value) {
  if (!tiles.length) return Promise.resolve(true);
  const [target, index] = [grid, grid.tiles.indexOf(tiles[0])];
  const changes = tiles.map(({ row }) => ({ row, concept: target.request.concept, value }));
  for (const tile of tiles) tile.pendingCount++;
  renderTiles();
  return enqueueSave(async () => {
    try {
      const { undo } = await postJson("answers", { changes, are_questions: isQuestionView(target.request) });
      undoSteps.push({ changes: undo, grid: structuredClone(target), index });
      undoSteps.splice(0, undoSteps.length - MAX_UNDO_STEPS);
      for (const tile of tiles) tile.value = value;
      storeSession();
    } finally {
      for (const tile of tiles) tile.pendingCount--;
    }
  });
}

// Undoing also returns to the grid as it was before that answer.
export function undoAnswer() {
  if (!undoSteps.length && !pendingSaveCount) return;
  enqueueSave(async () => {
    const step = undoSteps.at(-1);
    if (!step) return;
    await postJson("answers", { changes: step.changes, is_undo: true });
    undoSteps.pop();
    showGrid(step.grid, step.index);
  });
}

async function refreshSummary() {
  summary = await getJson("summary").catch(() => summary);
  renderOverview();
}

// Enter never skips, so that a repeated key loses no question.
export async function showNextGrid(maySkip) {
  if (!isQuestionView(grid.request)) return grid.has_more && loadGrid({ page: grid.request.page + 1 });
  const openTiles = listOpenTiles();
  if (openTiles.length && !maySkip) return selectTile(grid.tiles.indexOf(openTiles[0]));
  if (await saveAnswers(openTiles, "skip")) await loadGrid({});
}

export const showPreviousGrid = () => loadGrid({ page: grid.request.page - 1 });
export const reverseOrder = () => loadGrid({ lowest_first: !grid.request.lowest_first });

export function showSimilar() {
  getElement("enlarged").close();
  if (grid.tiles.length) loadGrid({ view: "similar", row: grid.tiles[selectedIndex].row });
}

export async function stepConcept(offset) {
  const index = summary.concepts.findIndex(({ name }) => name === grid.request.concept);
  await loadGrid({ concept: summary.concepts.at((index + offset) % summary.concepts.length).name });
  document.querySelector("#concepts [aria-current=true]")?.scrollIntoView({ block: "nearest" });
}

export async function retrainModel(acceptModel) {
  await saveQueue;
  await followRetraining(postJson("retraining", { accept_model: acceptModel }));
}

async function followRetraining(firstStatus) {
  let status;
  try {
    for (status = await firstStatus; status.state === "running"; status = await getJson("retraining")) {
      isRetraining = true;
      render.renderRetraining(status);
      if (grid) renderOverview();
      await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    }
  } catch (error) {
    status = { state: "failed", message: error.message };
  }
  isRetraining = false;
  // Questions stay in place, since replacing them would redirect the key that the user is about to press.
  await (grid && grid.request.view !== "tagged" ? refreshSummary() : loadGrid({}));
  render.renderRetraining(status);
}
