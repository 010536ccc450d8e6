// The review: from keys and clicks to decisions, and from the store's state to the page.

const PAGE_SIZE = 96;
const MAX_SELECTION = 50000; // as MAX_CARDS in server.py
const KEYS = {
  a: "accept", r: "keep", k: "keep", c: "class", d: "drop", backspace: "withdraw", delete: "withdraw",
  u: "undo", y: "redo", x: "select", " ": "select", enter: "view",
  arrowleft: "left", arrowright: "right", arrowup: "up", arrowdown: "down",
};

// The letter on the key if it is a Latin one, and otherwise the letter of its place on a US keyboard.
function keyName({ key, code }) {
  const isLatin = /^[\x20-\x7e]$/.test(key);
  return (!isLatin && /^Key[A-Z]$/.test(code) ? code.slice(3) : key).toLowerCase();
}

// Training copies of an evaluation image all go. Of other copies the best labelled one stays.
function spareCopies(cards) {
  const groups = Map.groupBy(cards.filter((card) => outcome(card) !== "dropped"), (card) => card.copies.group);
  return [...groups.values()].flatMap((members) => {
    const training = members.filter((card) => card.split === "train");
    const merit = (card) => (card.decision ? 2 : card.verdict === "unlabelled" ? -1 : (card.givenChance ?? 0));
    return training.length < members.length ? training : training.sort((a, b) => merit(b) - merit(a)).slice(1);
  });
}

function showStatus({ changed, kept, dropped, waiting, remaining, canUndo, canRedo, check }) {
  byId("progress").value = `${number(changed)} changed, ${number(kept)} kept, ${number(dropped)} dropped`;
  byId("undo").disabled = !canUndo;
  byId("redo").disabled = !canRedo;
  const range = ({ low, high }, format) => `95% interval ${format(low)} to ${format(high)}`;
  const queue = `${number(waiting)} flagged training ${waiting === 1 ? "image waits" : "images wait"} for a decision.`;
  const sentences = page.canJudge ? [queue] : [];
  // The page has one estimate of the noise, and the check's is the better one.
  if (page.canJudge) byId("noise").textContent = check?.rate ? percent(check.rate.rate) : byId("noise").dataset.own;
  if (check?.rate) {
    sentences.push(
      `By your ${number(check.answers)} answers to the guided check, ${percent(check.rate.rate)} of the given labels`,
      `were wrong (${range(check.rate, percent)}), and about ${number(check.remaining.rate)} errors remain`,
      `(${range(check.remaining, number)}).`,
    );
  } else if (page.canJudge) {
    sentences.push(`By Winnow's own estimate, about ${number(remaining)} errors remain.`);
  }
  if (check && page.canJudge && !waiting) sentences.push("The filter “Not flagged” goes on with the next most suspect.");
  byId("remaining").textContent = sentences.join(" ");
  if (!check) return;
  byId("refit")?.toggleAttribute("disabled", !(changed + kept + dropped));
  byId("check").hidden = check.answers === check.next;
  const left = `${number(check.next - check.answers)}${check.answers ? " more" : ""}`;
  byId("check").textContent = `Guided check: ${left} answers`;
}

class Review {
  #store = new Store();
  #picker = new Picker();
  #grid = new Grid(this.#store);
  #viewer = new Viewer(this.#store);
  #filterBar = new FilterBar(this.#store, this.#picker, (movesFocus) => enqueue(() => this.#search(movesFocus)));
  #found = { total: 0, more: false, last: undefined };
  #status;

  constructor() {
    this.#listenToCards();
    this.#listenToButtons();
    document.addEventListener("keydown", (event) => this.#onKey(event));
    // Cards scroll to below the toolbar, however many lines it has wrapped to.
    new ResizeObserver(([{ target }]) => {
      byId("cards").style.setProperty("--toolbar", `${target.offsetHeight}px`);
    }).observe(byId("toolbar"));
    addEventListener("beforeunload", (event) => actions.waiting && event.preventDefault());
    enqueue(() => this.#search(false));
    this.#watch();
    offerMap(this.#store);
  }

  // Not through `enqueue`: nobody should wait for a poll, or be warned of one on leaving.
  #watch() {
    let failure;
    this.#store.watch(async () => {
      try {
        if (!actions.waiting) await this.#sync(actions.last);
        if (failure) say((failure = ""));
      } catch (error) {
        say((failure = error.message), true);
      }
    });
  }

  // A poll passes the last action before it, and gives way to any that came since.
  async #sync(lastAction) {
    const cards = [...this.#grid.cards];
    const { status, decisions } = await this.#store.state(cards.map((card) => card.row));
    if (lastAction && lastAction !== actions.last) return;
    cards.forEach((card, place) => this.#grid.setDecision(card, decisions[place]));
    this.#viewer.refresh();
    if (this.#status && status.refits !== this.#status.refits) byId("outdated").hidden = false;
    showStatus((this.#status = status));
  }

  // Deciding does not search again: a card that vanished could not be corrected after a slip.
  async #search(movesFocus) {
    const { filters } = this.#filterBar;
    this.#viewer.dialog.close();
    const found = await this.#store.find(filters, undefined, PAGE_SIZE);
    this.#grid.clear(isGrouped(filters));
    this.#found.total = found.total;
    this.#add(found);
    this.#grid.setCurrent(this.#grid.cards[0]);
    byId("copies-note").hidden = !isGrouped(filters);
    byId("check-note").hidden = !filters.check;
    say("");
    await this.#sync();
    if (!movesFocus) return;
    byId("filters").scrollIntoView();
    this.#grid.focusCurrent();
  }

  async #showMore() {
    if (this.#found.more) this.#add(await this.#store.find(this.#filterBar.filters, this.#found.last, PAGE_SIZE));
  }

  #add({ cards, more }) {
    this.#grid.append(cards);
    Object.assign(this.#found, { more, last: cards.at(-1)?.row });
    const shown = this.#grid.cards.length;
    if (!more) this.#found.total = shown;
    byId("showing").textContent = shown
      ? `Showing ${number(shown)} of ${number(this.#found.total)}`
      : `No image ${page.embedded ? "in this file " : ""}matches these filters.`;
    byId("count").textContent = images(this.#found.total);
    byId("more").hidden = !more;
  }

  #goTo(card, inViewer = this.#viewer.isOpen) {
    if (!card) return;
    this.#grid.setCurrent(card);
    const place = this.#grid.cards.indexOf(card) + 1;
    if (inViewer) this.#viewer.show(card, `${number(place)} of ${number(Math.max(this.#found.total, place))}`);
    else this.#grid.focusCurrent();
  }

  async #move(direction) {
    const step = ["left", "up"].includes(direction) ? -1 : 1;
    const isSideways = this.#viewer.isOpen || ["left", "right"].includes(direction);
    const next = () => (isSideways ? this.#grid.beside(step) : this.#grid.inNextLine(step));
    if (step > 0 && !next()) await this.#showMore();
    const card = next();
    this.#goTo(card);
    return Boolean(card);
  }

  // `labelOf` gives a card's new label, or undefined to leave it undecided.
  async #decide(cards, labelOf) {
    const labels = cards.map((card) => [card.key, labelOf(card)]);
    const withdrawn = labels.filter(([, label]) => label === undefined).map(([key]) => key);
    await this.#store.decide(labels.filter(([, label]) => label !== undefined), withdrawn);
    await this.#sync();
    say(cards.length > 1 ? `Done for ${images(cards.length)}.` : "");
  }

  // The class is asked for at once, so that the letters typed next are not taken for commands.
  #choose(choice, act) {
    if (choice !== "class") return enqueue(() => act(CHOICES[choice] ?? (() => undefined)));
    const onChoice = (name) => enqueue(() => act(() => name));
    this.#picker.open({ title: "The right class", names: () => page.classes, onChoice });
  }

  async #decideSelection(labelOf) {
    const cards = [...this.#grid.selection.values()];
    await this.#decide(cards, labelOf);
    this.#grid.select(cards, false);
  }

  async #decideCurrent(labelOf) {
    const card = this.#grid.current;
    await this.#decide([card], labelOf);
    if (labelOf(card) === undefined || (await this.#move("right"))) return;
    this.#viewer.dialog.close();
    say("That was the last image here.");
    if (this.#filterBar.filters.check) byId("review").scrollIntoView();
  }

  async #step(action) {
    const { count, card } = await this.#store.step(action);
    if (count === 1 && card && !this.#grid.withRow(card.row)) this.#grid.prepend(card);
    await this.#sync();
    this.#goTo(this.#grid.withRow(card?.row));
    const what = count === 1 && card ? isolated(card.key) : images(count);
    say(count ? `${action === "undo" ? "Undone" : "Redone"}: ${what}` : `Nothing to ${action}.`);
  }

  async #findAll(filters) {
    return (await this.#store.find(filters, undefined, MAX_SELECTION)).cards;
  }

  // Whole groups are fetched, since a hidden member may be the one that stays.
  async #dropCopies({ copies, group }) {
    const spare = spareCopies(await this.#findAll({ copies, group }));
    await this.#decide(spare, CHOICES.drop);
    say(`Dropped ${images(spare.length)}.`);
  }

  #onKey(event) {
    const { target, ctrlKey, metaKey, shiftKey } = event;
    if (event.defaultPrevented || event.altKey || this.#picker.isOpen || target.matches("[type=search]")) return;
    const name = keyName(event);
    const withControl = { z: shiftKey ? "redo" : "undo", y: "redo" };
    const command = ctrlKey || metaKey ? withControl[name] : name === "u" && shiftKey ? "redo" : KEYS[name];
    const isMove = ["left", "right", "up", "down"].includes(command);
    const isOnCards = this.#viewer.isOpen || target.closest(".card");
    // Elsewhere these keys scroll, or press a button.
    if (!command || (isMove && !isOnCards) || ([" ", "enter"].includes(name) && !target.matches(".card"))) return;
    event.preventDefault();
    if (event.repeat && (!isMove || actions.waiting)) return;

    if (command === "undo" || command === "redo") enqueue(() => this.#step(command));
    else if (isMove) enqueue(() => this.#grid.current && this.#move(command));
    else if (command === "view") enqueue(() => this.#goTo(this.#grid.current, true));
    else if (command === "select") enqueue(() => this.#toggleCurrent());
    else this.#choose(command, (labelOf) => this.#decideByKey(labelOf));
  }

  #toggleCurrent() {
    const { current, selection } = this.#grid;
    if (current && !this.#viewer.isOpen) this.#grid.select([current], !selection.has(current.row));
  }

  #decideByKey(labelOf) {
    if (this.#viewer.isOpen) return this.#decideCurrent(labelOf);
    if (this.#grid.selection.size) return this.#decideSelection(labelOf);
    if (!this.#grid.current) return;
    // No key decides on an image that is out of sight.
    return this.#grid.isCurrentInView ? this.#decideCurrent(labelOf) : this.#grid.focusCurrent();
  }

  #listenToCards() {
    const grid = this.#grid;
    byId("cards").addEventListener("click", ({ target, shiftKey, detail }) => {
      const card = grid.cardAt(target);
      if (target.matches(".drop-copies")) enqueue(() => this.#dropCopies(target.closest(".group").dataset));
      if (!card || (detail > 1 && !target.matches("input"))) return;
      if (target.matches("input")) {
        const ends = [shiftKey ? grid.current : card, card].map((end) => grid.cards.indexOf(end));
        grid.select(grid.cards.slice(Math.min(...ends), Math.max(...ends) + 1), target.checked);
      }
      enqueue(() => (target.matches("img") ? this.#goTo(card, true) : grid.setCurrent(card)));
      if (target.matches("button")) this.#choose(target.value, (labelOf) => this.#decide([card], labelOf));
    });
    this.#viewer.dialog.addEventListener("click", ({ target, detail }) => {
      if (target.dataset.move) enqueue(() => this.#move(target.dataset.move));
      if (target.matches(".undo")) enqueue(() => this.#step("undo"));
      // The second click of a double click would fall on the next image.
      if (target.matches(".choices button") && detail < 2) {
        this.#choose(target.value, (labelOf) => this.#decideCurrent(labelOf));
      }
    });
    this.#viewer.dialog.addEventListener("close", () => this.#filterBar.filters.check || grid.focusCurrent());
  }

  #listenToButtons() {
    const onClick = (id, action) => byId(id)?.addEventListener("click", () => enqueue(action));
    onClick("more", () => this.#showMore());
    onClick("undo", () => this.#step("undo"));
    onClick("redo", () => this.#step("redo"));
    onClick("select-all", () => this.#selectAll());
    onClick("drop-all-copies", () => this.#dropCopies(this.#filterBar.filters));
    onClick("download", () => this.#download());
    onClick("refit", () => this.#refit());
    onClick("check", () => {
      this.#filterBar.replace({ check: this.#status.check.next, decision: "undecided" });
      enqueue(() => this.#goTo(this.#grid.current, true));
    });
    byId("reload")?.addEventListener("click", () => location.reload());
    byId("load").addEventListener("click", () => byId("file").click());
    byId("file").addEventListener("change", ({ target }) => {
      const [file] = target.files;
      enqueue(() => this.#load(file).finally(() => (target.value = "")));
    });
    byId("bulk").addEventListener("click", ({ target, detail }) => {
      if (target.value && detail < 2) this.#choose(target.value, (labelOf) => this.#decideSelection(labelOf));
    });
    document.addEventListener("click", (event) => {
      const link = event.target.closest("[data-filters]");
      if (!link) return;
      event.preventDefault();
      this.#filterBar.replace(JSON.parse(link.dataset.filters));
    });
  }

  async #selectAll() {
    const grid = this.#grid;
    if (grid.selection.size) return grid.select([...grid.selection.values()], false);
    grid.select(await this.#findAll(this.#filterBar.filters), true);
    say(grid.selection.size === MAX_SELECTION ? `A selection holds the first ${images(MAX_SELECTION)}.` : "");
  }

  async #download() {
    const content = JSON.stringify(await this.#store.download(), null, 1);
    const href = URL.createObjectURL(new Blob([content], { type: "application/json" }));
    element("a", { href, download: `decisions-${page.name}.json` }).click();
  }

  async #load(file) {
    const { count } = await this.#store.load(file);
    await this.#sync();
    say(`Loaded decisions on ${images(count)}.`);
  }

  async #refit() {
    say("Refitting…");
    await this.#store.refit();
    setTimeout(() => location.reload()); // once this action has ended, so that leaving needs no warning
  }
}

if (byId("review")) new Review();
