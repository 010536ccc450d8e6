// Choosing one of many names by typing.

class Picker {
  static SHOWN = 200;
  #dialog = byId("picker");
  #input = this.#dialog.querySelector("input");
  #list = this.#dialog.querySelector("ul");
  #request;
  #options = [];
  #place = 0;
  #listing = Promise.resolve();

  constructor() {
    this.#input.addEventListener("input", () => this.#search());
    this.#input.addEventListener("keydown", (event) => {
      const steps = { ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (event.isComposing || !(steps || event.key === "Enter")) return;
      event.preventDefault();
      if (steps) this.#mark(this.#place + steps);
      else if (!event.repeat) this.#listing.then(() => this.#choose(this.#place));
    });
    this.#dialog.addEventListener("click", (event) => {
      if (event.target === this.#dialog) this.#dialog.close();
      else if (event.target.matches("li")) this.#choose([...this.#list.children].indexOf(event.target));
    });
  }

  get isOpen() {
    return this.#dialog.open;
  }

  // `names(text)` gives the candidates. `any` words the choice of none of them, which passes on undefined.
  open({ title, names, any, onChoice }) {
    this.#request = { names, any, onChoice };
    this.#dialog.querySelector("label").textContent = title;
    this.#input.value = "";
    this.#options = [];
    this.#list.replaceChildren();
    this.#dialog.showModal();
    this.#search();
  }

  #search() {
    const { names, any } = this.#request;
    const typed = this.#input.value;
    const plain = (text) => text.normalize("NFKD").replace(/\p{Diacritic}/gu, "").replace(/[_-]/g, " ").toLowerCase();
    const wanted = plain(typed.trim());
    const rank = (name) => (name === typed ? 0 : plain(name) === wanted ? 1 : plain(name).startsWith(wanted) ? 2 : 3);
    const list = async () => {
      const found = (await names(typed.trim())).filter((name) => plain(name).includes(wanted));
      this.#options = (wanted ? found.sort((a, b) => rank(a) - rank(b)) : found).slice(0, Picker.SHOWN);
      if (any && !wanted) this.#options.unshift(undefined);
      const item = (name, place) => element("li", { id: `option-${place}`, role: "option", dir: "auto" }, name ?? any);
      this.#list.replaceChildren(...this.#options.map((name, place) => item(name === "" ? "(blank)" : name, place)));
      this.#mark(0);
    };
    this.#listing = this.#listing.then(list).catch((error) => say(error.message, true));
  }

  #mark(place) {
    const item = this.#list.children[place];
    if (!item) return;
    this.#place = place;
    for (const other of this.#list.children) other.ariaSelected = String(other === item);
    this.#input.setAttribute("aria-activedescendant", item.id);
    item.scrollIntoView({ block: "nearest" });
  }

  #choose(place) {
    if (!this.isOpen || place >= this.#options.length) return;
    this.#dialog.close();
    this.#request.onChoice(this.#options[place]);
  }
}
