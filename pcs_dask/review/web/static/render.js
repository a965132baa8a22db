// From state to elements. Names and ids are only ever assigned as text.

const PROGRESS_ANSWERS = 24;

export const getElement = (id) => document.getElementById(id);
export const isQuestionView = (request) => ["questions", "random"].includes(request.view);

const cloneTemplate = (id) => getElement(id).content.firstElementChild.cloneNode(true);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (value) => `${Math.round(100 * value)}%`;
const describeCounts = ({ yes, no, tagged }) => `${(yes + no).toLocaleString("en")} answered · ${tagged.toLocaleString("en")} tagged`;

function describeQuality(quality) {
  return ["precision", "recall"].map((name) => {
    const estimate = quality[name];
    if (!estimate) return `${name} not known yet`;
    return `${name} ${formatPercent(estimate.value)} (${Math.round(100 * estimate.low)}–${formatPercent(estimate.high)})`;
  });
}

export function renderSummary(summary, isRetraining) {
  document.title = `${summary.name}: pcs-dask review`;
  getElement("run-name").textContent = summary.name;
  getElement("generation").textContent = `model generation ${summary.generation}`;
  getElement("search").placeholder = summary.has_text_search ? "Search photos by description" : "Find rows similar to an id";
  getElement("concept-filter").hidden = summary.concepts.length <= 20;
  const count = summary.untrained_count;
  getElement("retrain").textContent = isRetraining ? "Retraining…" : count ? `Retrain (${formatCount(count, "new answer")})` : "Retrain";
  getElement("retrain").classList.toggle("primary", count > 0);
  const { quality } = summary;
  getElement("overall-quality").textContent = quality.answer_count
    ? [`From ${formatCount(quality.answer_count, "random answer")}:`, ...describeQuality(quality)].join("\n")
    : "Precision and recall come from the questions that are drawn at random.";
}

export function renderConcepts(concepts, selectedName) {
  const [list, select] = [getElement("concepts"), getElement("concept-select")];
  if (list.children.length !== concepts.length) {
    list.replaceChildren(...concepts.map(() => cloneTemplate("concept-template")));
    select.replaceChildren(...concepts.map(() => new Option()));
  }
  const filter = getElement("concept-filter").value.toLowerCase();
  concepts.forEach((concept, index) => {
    const [item, answerCount] = [list.children[index], concept.yes + concept.no];
    item.hidden = !concept.name.toLowerCase().includes(filter);
    Object.assign(item.firstChild, { value: concept.name, title: `${concept.name}: ${describeCounts(concept)}`, ariaCurrent: concept.name === selectedName });
    item.querySelector(".name").textContent = concept.name;
    item.querySelector(".counts").textContent = answerCount ? `${formatCount(answerCount, "answer")}` : "";
    Object.assign(item.querySelector("progress"), { max: PROGRESS_ANSWERS, value: answerCount });
    Object.assign(select.options[index], { value: concept.name, textContent: `${concept.name} (${formatCount(answerCount, "answer")})` });
  });
  select.value = selectedName;
}

export function renderHeading(request, summary) {
  const [name, subject] = [`“${request.concept}”`, summary.has_images ? "photo" : "row"];
  getElement("title").textContent = {
    questions: `Is this ${name}?`,
    random: `Is this ${name}? (drawn at random)`,
    tagged: `Tagged ${name}`,
    answered: `Your answers for ${name}`,
    search: `Results for “${request.query}”: is this ${name}?`,
    similar: `Similar ${subject}s: is this ${name}?`,
  }[request.view];
  const concept = summary.concepts.find((item) => item.name === request.concept);
  if (concept) {
    const { quality } = concept;
    const scores = quality.answer_count ? [`${describeQuality(quality).join(", ")} from ${formatCount(quality.answer_count, "random answer")}`] : [];
    getElement("subtitle").textContent = [describeCounts(concept), ...scores].join(" · ");
  }
  Object.assign(getElement("order"), { hidden: request.view !== "tagged", textContent: request.lowest_first ? "least sure first" : "surest first" });
  for (const button of getElement("views").children) button.ariaPressed = button.dataset.view === request.view;
}

export function createTile(tile, imageDirectory) {
  const element = cloneTemplate("tile-template");
  const [image, text] = element.querySelector(".image").children;
  const showText = (content) => {
    image.hidden = true;
    text.textContent = content;
  };
  if (imageDirectory) {
    image.addEventListener("error", () => showText(`${tile.id} cannot be read`));
    Object.assign(image, { alt: tile.id, src: `${imageDirectory}/${tile.row}` });
  } else {
    showText(tile.id);
  }
  Object.assign(element.querySelector("figcaption"), { textContent: tile.id, title: tile.id });
  element.dataset.row = tile.row;
  return element;
}

// `tile.value` changes only after the server has saved it.
export function updateTile(element, tile) {
  element.dataset.value = tile.value ?? "";
  element.ariaBusy = tile.pendingCount > 0;
  element.querySelector(".badge").textContent = tile.label && !tile.value ? `labelled ${tile.label}` : "";
  for (const button of element.querySelector(".answers").children) button.ariaPressed = button.dataset.action === tile.value;
}

export function renderFooter({ request, tiles, has_more }, openCount, canUndo) {
  const asks = isQuestionView(request);
  getElement("undo").disabled = !canUndo;
  for (const id of ["rest-yes", "rest-no"]) Object.assign(getElement(id), { disabled: !openCount, hidden: request.view === "answered" });
  getElement("previous").hidden = asks || !request.page;
  Object.assign(getElement("next"), { textContent: asks && openCount ? "Skip the rest" : "Next", disabled: !has_more || !tiles.length });
  getElement("next").classList.toggle("primary", !asks || !openCount);
  getElement("empty").hidden = tiles.length > 0;
  getElement("empty").textContent = asks ? "No question is open for this concept." : "There is nothing to show.";
}

export function renderRetraining({ state, message }) {
  Object.assign(getElement("retraining"), { hidden: state === "idle", className: `notice ${state}` });
  getElement("retraining-message").textContent = state === "running" ? `Retraining. You can go on answering. ${message}` : message;
  getElement("accept-model").hidden = state !== "rejected";
  getElement("retrain").disabled = state === "running";
}

export function renderError(message) {
  Object.assign(getElement("error"), { hidden: !message, textContent: message });
}
