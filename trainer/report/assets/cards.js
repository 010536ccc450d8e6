// The grid of cards: drawing it, the current card, and the selection.

const CHOICES = {
  accept: (card) => card.proposed,
  keep: (card) => card.given,
  drop: () => null,
};

function showPicture(image, address) {
  const fail = () => Object.assign(image, { alt: "Image not readable" }).removeAttribute("src");
  Object.assign(image, { alt: "", onerror: fail });
  if (address) image.src = address;
  else fail();
}

// Fills a card of the grid, or the large view.
function describe(place, card) {
  const part = (name) => place.querySelector(`.${name}`);
  const chance = (share) => (share === null ? "" : `, ${percent(share)}`);
  const isDrop = card.proposed === null;
  const hasSuggestion = card.proposed !== card.given;
  const remark = card.givenChance === null ? "Not judged" : "No change";
  const split = card.split === "train" ? "" : ` (${card.split})`;
  part("given-title").textContent = `Given${split}${card.verdict === "unlabelled" ? "" : chance(card.givenChance)}`;
  part("given").textContent = card.given;
  part("suggested-title").textContent = `Suggested${hasSuggestion && !isDrop ? chance(card.proposedChance) : ""}`;
  part("suggested").textContent = isDrop ? "No class: drop it" : hasSuggestion ? card.proposed : remark;
  part("suggested").classList.toggle("remark", isDrop || !hasSuggestion);
  part("key").textContent = card.key;
  part("choices [value=accept]").disabled = !hasSuggestion;
  showDecision(place, card);
}

function showDecision(place, card) {
  const label = card.decision?.label;
  place.dataset.outcome = outcome(card);
  const words = { undecided: "", kept: "Kept", dropped: "Dropped", changed: `Now ${isolated(label)}` };
  place.querySelector(".outcome").textContent = words[outcome(card)];
  const chosen = ["keep", "accept", "drop"].find((choice) => CHOICES[choice](card) === label) ?? "class";
  for (const button of place.querySelectorAll(".choices button")) {
    button.ariaPressed = String(label !== undefined && button.value === chosen);
  }
}

class Grid {
  cards = [];
  current;
  selection = new Map(); // row -> card, including cards that are not drawn
  #root = byId("cards");
  #places = new Map(); // row -> element
  #store;

  constructor(store) {
    this.#store = store;
  }

  clear(grouped) {
    this.cards = [];
    this.current = undefined;
    this.#places.clear();
    this.#root.replaceChildren();
    this.#root.classList.toggle("grouped", grouped);
    this.select([...this.selection.values()], false);
  }

  cardAt = (target) => this.withRow(Number(target.closest(".card")?.dataset.row));
  withRow = (row) => this.cards.find((card) => card.row === row);

  append(cards) {
    for (const card of cards.filter(({ row }) => !this.#places.has(row))) {
      this.#parentOf(card).append(this.#draw(card));
      this.cards.push(card);
    }
  }

  // Shows a card that the filters leave out.
  prepend(card) {
    this.#root.prepend(this.#draw(card));
    this.cards.unshift(card);
  }

  #parentOf({ copies }) {
    if (!this.#root.classList.contains("grouped")) return this.#root;
    if (this.#root.lastElementChild?.dataset.group !== String(copies.group)) {
      const group = fromTemplate("group-template");
      group.dataset.group = copies.group;
      group.querySelector("h3").textContent = `${new Map(page.kinds).get(copies.kind)} (${number(copies.size)})`;
      this.#root.append(group);
    }
    return this.#root.lastElementChild;
  }

  #draw(card) {
    const place = fromTemplate("card-template");
    place.dataset.row = card.row;
    place.ariaLabel = card.key;
    place.querySelector("input").checked = this.selection.has(card.row);
    showPicture(place.querySelector("img"), this.#store.picture(card.row, "thumbnail"));
    describe(place, card);
    this.#places.set(card.row, place);
    return place;
  }

  setDecision(card, decision) {
    if (card.decision?.label === decision?.label) return;
    card.decision = decision;
    showDecision(this.#places.get(card.row), card);
  }

  // Only the current card is in the tab order, so that Tab can get past a thousand of them.
  setCurrent(card) {
    for (const [each, isCurrent] of [[this.current, false], [card, true]]) {
      const place = this.#places.get(each?.row);
      if (!place) continue;
      place.classList.toggle("current", isCurrent);
      for (const stop of [place, ...place.querySelectorAll("button, input")]) stop.tabIndex = isCurrent ? 0 : -1;
    }
    this.current = card;
  }

  focusCurrent() {
    const place = this.#places.get(this.current?.row);
    place?.focus({ preventScroll: true });
    place?.scrollIntoView({ block: "nearest" });
  }

  get isCurrentInView() {
    const box = this.#places.get(this.current.row).querySelector("img").getBoundingClientRect();
    const middle = (box.top + box.bottom) / 2;
    return middle > Math.max(byId("toolbar").getBoundingClientRect().bottom, 0) && middle < innerHeight;
  }

  beside = (steps) => this.cards[this.cards.indexOf(this.current) + steps];

  // The nearest card of the next line up (-1) or down (1).
  inNextLine(direction) {
    const box = (card) => this.#places.get(card.row).getBoundingClientRect();
    const from = box(this.current);
    let nearest;
    for (let place = this.cards.indexOf(this.current) + direction; this.cards[place]; place += direction) {
      const { top, left } = box(this.cards[place]);
      if (top === from.top) continue;
      const distance = Math.abs(left - from.left);
      if (nearest && (top !== nearest.top || distance > nearest.distance)) break;
      nearest = { card: this.cards[place], top, distance };
    }
    return nearest?.card;
  }

  select(cards, isSelected) {
    for (const card of cards) {
      if (isSelected) this.selection.set(card.row, card);
      else this.selection.delete(card.row);
      const box = this.#places.get(card.row)?.querySelector("input");
      if (box) box.checked = isSelected;
    }
    const { size } = this.selection;
    byId("select-all").textContent = size ? `Deselect ${number(size)}` : "Select all";
    for (const button of byId("bulk").children) button.disabled = !size;
  }
}
