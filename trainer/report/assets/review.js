// Filtering the suspect images, deciding on them, and downloading the decisions.
(() => {
  "use strict";
  const review = document.getElementById("review");
  if (!review) return;

  const PAGE_SIZE = 24;
  const byId = (id) => document.getElementById(id);
  const grid = review.querySelector(".cards");
  const cards = [...grid.children];
  const filters = { class: byId("class-filter"), verdict: byId("verdict-filter"), decision: byId("decision-filter") };
  const storageKey = `winnow-decisions-${review.dataset.run}`;
  const keyOf = (card) => JSON.parse(card.dataset.key);

  let decisions = new Map(); // image key -> "accept" or "reject"
  let matching = [];
  let limit = PAGE_SIZE;

  // Browsers may forbid storage, or run out of it. Reviewing still works then.
  function withStorage(action) {
    try {
      action(localStorage);
    } catch {
      byId("unsaved").hidden = false;
    }
  }

  function loadDecisions() {
    withStorage((storage) => (decisions = new Map(JSON.parse(storage.getItem(storageKey)))));
    cards.forEach(showDecision);
    showProgress();
  }

  function decide(card, decision) {
    if (decision) decisions.set(keyOf(card), decision);
    else decisions.delete(keyOf(card));
    withStorage((storage) => storage.setItem(storageKey, JSON.stringify([...decisions])));
    showDecision(card);
    showProgress();
  }

  function showDecision(card) {
    card.dataset.decision = decisions.get(keyOf(card)) ?? "none";
    for (const button of card.querySelectorAll("button")) {
      button.setAttribute("aria-pressed", button.value === card.dataset.decision);
    }
  }

  function showProgress() {
    const rejected = [...decisions.values()].filter((decision) => decision === "reject").length;
    byId("progress").value = `${decisions.size - rejected} accepted, ${rejected} rejected`;
  }

  // Deciding does not filter again: a card that vanished could not be corrected after a slip.
  function applyFilters() {
    const chosen = Object.entries(filters).filter(([, select]) => select.value);
    matching = cards.filter((card) => chosen.every(([name, select]) => card.dataset[name] === select.value));
    showFirst(PAGE_SIZE);
    makeTabStop(matching[0]);
  }

  function showFirst(count) {
    limit = Math.min(count, matching.length);
    const shown = new Set(matching.slice(0, limit));
    for (const card of cards) card.hidden = !shown.has(card);
    byId("showing").textContent = limit ? `Showing ${limit} of ${matching.length.toLocaleString("en")}` : "No image matches these filters.";
    byId("more").hidden = limit === matching.length;
  }

  // Only one card is in the tab order, so that Tab can get past a thousand of them.
  function makeTabStop(card) {
    for (const element of grid.querySelectorAll('[tabindex="0"]')) element.tabIndex = -1;
    if (card) for (const element of [card, ...card.querySelectorAll("button")]) element.tabIndex = 0;
  }

  function moveFocus(card, steps) {
    const place = matching.indexOf(card) + steps;
    if (!matching[place]) return;
    if (place >= limit) showFirst(limit + PAGE_SIZE);
    matching[place].focus({ preventScroll: true });
    matching[place].scrollIntoView({ block: "nearest" });
  }

  function download() {
    const content = {
      format_version: Number(review.dataset.version),
      run: review.dataset.run,
      decisions: [...decisions].map(([key, decision]) => ({ key, decision })),
    };
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([JSON.stringify(content, null, 2)], { type: "application/json" }));
    link.download = `decisions-${review.dataset.name}.json`;
    link.click();
  }

  grid.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const card = event.target.closest(".card");
    const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
    const key = event.key.toLowerCase();
    const decision = { a: "accept", r: "reject" }[key];
    const steps = { arrowleft: -1, arrowright: 1, arrowup: -columns, arrowdown: columns }[key];
    if (!decision && !steps && key !== "u") return;
    event.preventDefault();
    if (!steps) decide(card, decision);
    if (steps || decision) moveFocus(card, steps ?? 1);
  });
  grid.addEventListener("click", (event) => {
    const button = event.target.closest("button");
    if (!button) return;
    const card = button.closest(".card");
    decide(card, card.dataset.decision === button.value ? undefined : button.value);
  });
  grid.addEventListener("focusin", (event) => makeTabStop(event.target.closest(".card")));
  for (const select of Object.values(filters)) select.addEventListener("change", applyFilters);
  for (const link of document.querySelectorAll("[data-show-class]")) {
    link.addEventListener("click", () => {
      filters.class.value = link.dataset.showClass;
      filters.verdict.value = filters.decision.value = "";
      applyFilters();
    });
  }
  byId("more").addEventListener("click", () => showFirst(limit + 2 * PAGE_SIZE));
  byId("download").addEventListener("click", download);
  // Without this, two tabs on one report would overwrite each other's decisions.
  addEventListener("storage", loadDecisions);

  loadDecisions();
  applyFilters();
})();
