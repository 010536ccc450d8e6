// The large view of one image, beside examples of its given and suggested class.

class Viewer {
  dialog = byId("viewer");
  #image = this.dialog.querySelector(".stage img");
  #store;
  #card;

  constructor(store) {
    this.#store = store;
    this.#image.addEventListener("click", () => this.#image.classList.toggle("zoomed"));
    this.dialog.querySelector(".close").addEventListener("click", () => this.dialog.close());
  }

  get isOpen() {
    return this.dialog.open;
  }

  show(card, caption) {
    this.#card = card;
    this.#image.classList.remove("zoomed");
    // Or the previous picture would stay beside the new labels until this one has loaded.
    this.#image.removeAttribute("src");
    showPicture(this.#image, this.#store.picture(card.row, "image"));
    describe(this.dialog, card);
    this.dialog.querySelector(".place").textContent = caption;
    const cells = Object.entries(card.columns).filter(([, value]) => value);
    this.dialog
      .querySelector(".cells")
      .replaceChildren(...cells.map(([name, value]) => element("li", {}, `${isolated(name)}: ${isolated(value)}`)));
    const link = this.dialog.querySelector("[data-filters]");
    link.hidden = !card.copies;
    link.dataset.filters = JSON.stringify({ copies: "any", group: card.copies?.group });
    this.#showExamples("given", card.given, card);
    this.#showExamples("suggested", card.proposed === card.given ? null : card.proposed, card);
    if (!this.isOpen) this.dialog.showModal();
  }

  async #showExamples(role, name, card) {
    const place = this.dialog.querySelector(`.${role}-examples`);
    place.replaceChildren();
    if (name === null) return;
    let rows;
    try {
      rows = await this.#store.examples(name);
    } catch (error) {
      return say(error.message, true);
    }
    if (card !== this.#card) return;
    const example = (row) => {
      const image = element("img", { title: `An example of ${isolated(name)}` });
      showPicture(image, this.#store.picture(row, "thumbnail"));
      return image;
    };
    place.replaceChildren(...rows.filter((row) => row !== card.row).map(example));
  }

  refresh() {
    if (this.isOpen) showDecision(this.dialog, this.#card);
  }
}
