// Cards from report.html itself, and decisions in the browser's storage. server_store.js has the same methods.

class Store {
  #file = page.embedded;
  #cards = new Map(this.#file.cards.map((card) => [card.key, card]));
  #rows = new Map(this.#file.cards.map((card) => [card.row, card]));
  #examples = new Map(this.#file.examples);
  // Those that the run held when this file was written.
  #stored = new Map(this.#file.cards.map((card) => [card.key, card.decision]));
  #storageKey = `winnow-review-${this.#file.run}`;
  #isStoring = true;
  // Each step lists [key, decision]. The first `done` steps are in force; the others can be redone.
  #history = { format_version: this.#file.formatVersion, steps: [], done: 0, downloaded: [] };
  #decisions = new Map();

  constructor() {
    this.#withStorage((storage) => {
      const version1 = JSON.parse(storage.getItem(`winnow-decisions-${this.#file.run}`));
      if (version1) Object.assign(this.#history, { steps: [this.#fromVerdicts(version1)], done: 1 });
    });
    this.#read();
  }

  // Browsers may forbid storage, or run out of it. Reviewing still works then.
  #withStorage(action) {
    try {
      if (this.#isStoring) action(localStorage);
    } catch {
      this.#isStoring = false;
      byId("unsaved").hidden = false;
      addEventListener("beforeunload", (event) => this.#history.done && event.preventDefault());
    }
  }

  #read() {
    this.#withStorage((storage) => (this.#history = JSON.parse(storage.getItem(this.#storageKey)) ?? this.#history));
    this.#decisions = new Map(this.#history.steps.slice(0, this.#history.done).flat());
  }

  #write() {
    this.#withStorage((storage) => storage.setItem(this.#storageKey, JSON.stringify(this.#history)));
    this.#read();
  }

  #decision = (key) => (this.#decisions.has(key) ? this.#decisions : this.#stored).get(key) ?? null;
  #current = (card) => ({ ...card, decision: this.#decision(card.key) });

  #fromVerdicts(verdicts) {
    return verdicts
      .filter(([key]) => this.#cards.has(key))
      .map(([key, verdict]) => [key, { label: this.#cards.get(key)[verdict === "accept" ? "proposed" : "given"] }]);
  }

  #matches(card, filters) {
    const verdicts = filters.verdict === "flagged" ? ["mislabeled", "out_of_distribution"] : [filters.verdict];
    const tests = {
      verdict: () => verdicts.includes(card.verdict),
      decision: (wanted) => (wanted === "decided" ? card.decision : outcome(card) === wanted),
      given: (name) => card.given === name,
      suggested: (name) => card.proposed === name,
      split: (split) => card.split === split,
      copies: (kind) => card.copies && ["any", card.copies.kind].includes(kind),
      group: (group) => card.copies?.group === Number(group),
      name: (text) => card.key.toLowerCase().includes(text.toLowerCase()),
      columns: (values) => Object.entries(values).every(([name, value]) => card.columns[name] === value),
    };
    return Object.entries(tests).every(([name, test]) => filters[name] === undefined || test(filters[name]));
  }

  find(filters, after, limit) {
    let order = this.#file.cards.map(this.#current);
    if (isGrouped(filters)) {
      const rank = ({ copies }) => page.kinds.findIndex(([kind]) => kind === copies.kind);
      const isTraining = (card) => card.split === "train";
      order = order.filter((card) => card.copies);
      order.sort((a, b) => rank(a) - rank(b) || a.copies.group - b.copies.group || isTraining(a) - isTraining(b));
    }
    const matching = (cards) => cards.filter((card) => this.#matches(card, filters));
    const rest = matching(order.slice(order.findIndex((card) => card.row === after) + 1));
    return { cards: rest.slice(0, limit), total: matching(order).length, more: rest.length > limit };
  }

  state(rows) {
    this.#read();
    const { steps, done } = this.#history;
    const status = { ...this.#file.progress, canUndo: done > 0, canRedo: done < steps.length };
    for (const card of this.#file.cards.map(this.#current).filter((card) => card.decision)) {
      status[outcome(card)] += 1;
      if (card.split !== "train" || card.verdict === "unlabelled") continue;
      status.waiting -= card.verdict !== "clean";
      status.remaining = Math.max(status.remaining - (1 - (card.givenChance ?? 1)), 0);
    }
    return { status, decisions: rows.map((row) => this.#decision(this.#rows.get(row).key)) };
  }

  examples = (name) => this.#examples.get(name) ?? [];
  picture = (row) => this.#file.pictures[row];
  watch = (onChange) => addEventListener("storage", onChange);

  values(column) {
    return [...new Set(this.#file.cards.map((card) => card.columns[column]))].sort();
  }

  decide(labels, withdrawn) {
    this.#add([...labels.map(([key, label]) => [key, { label }]), ...withdrawn.map((key) => [key, null])]);
  }

  #add(entries) {
    this.#read();
    const step = entries.filter(([key, decision]) => this.#decision(key)?.label !== decision?.label);
    if (!step.length) return;
    this.#history.steps.splice(this.#history.done++, Infinity, step);
    this.#write();
  }

  step(action) {
    this.#read();
    const step = this.#history.steps[this.#history.done - (action === "undo")];
    if (!step) return { count: 0 };
    this.#history.done += action === "undo" ? -1 : 1;
    this.#write();
    const card = this.#cards.get(step[0][0]);
    return { count: step.length, card: card && this.#current(card) };
  }

  // The run's own decisions are left out: by now they may have been revised there. Those of an earlier download
  // may be in the run by now, so any that were undone since are taken back.
  download() {
    this.#read();
    this.#history.downloaded = [...new Set([...this.#decisions.keys(), ...this.#history.downloaded])];
    this.#write();
    const entries = this.#history.downloaded.map((key) => [key, this.#decision(key)]);
    return {
      format_version: this.#file.formatVersion,
      data: this.#file.data,
      decisions: entries.filter(([, decision]) => decision).map(([key, { label }]) => ({ key, label })),
      withdrawn: entries.filter(([, decision]) => !decision).map(([key]) => key),
    };
  }

  async load(file) {
    const refuse = (reason) => {
      throw new Error(`${file.name} ${reason}.`);
    };
    const content = await new Response(file).json().catch(() => null);
    const { format_version: version, decisions, withdrawn = [] } = content ?? {};
    if (version > this.#file.formatVersion) refuse("was written by a newer Winnow");
    if (!Array.isArray(decisions) || !Array.isArray(withdrawn)) refuse("holds no decisions");
    if (version === 1 ? content.run !== this.#file.run : content.data !== this.#file.data) refuse("is for another run");
    const labels = new Set([...page.classes, page.unlabelled, null]);
    const isValid = (entry) => (version === 1 ? ["accept", "reject"].includes(entry.decision) : labels.has(entry.label));
    if (!decisions.every((entry) => typeof entry?.key === "string" && isValid(entry))) refuse("is damaged");
    const entries =
      version === 1
        ? this.#fromVerdicts(decisions.map(({ key, decision }) => [key, decision]))
        : decisions.map(({ key, label }) => [key, { label }]);
    this.#add([...entries, ...withdrawn.map((key) => [key, null])]);
    return { count: entries.length };
  }
}
