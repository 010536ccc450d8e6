// The filters. They live in the page's address, so they survive a reload.

const isGrouped = (filters) => filters.copies !== undefined || filters.group !== undefined;

class FilterBar {
  static COLUMN = "column.";
  #bar = byId("filters");
  #defaults = JSON.parse(this.#bar.dataset.defaults);
  #values; // name -> text, for the filters that are set
  #onChange;

  constructor(store, picker, onChange) {
    const address = new URLSearchParams(location.search);
    const saved = address.has("filtered") ? [...address] : Object.entries(this.#defaults);
    this.#values = new Map(saved.filter(([name]) => !["filtered", "token"].includes(name)));
    this.#onChange = onChange;
    this.#show();

    // Arrow keys step through a closed list, and each step is a change that must not take the focus away.
    let isStepping = false;
    this.#bar.addEventListener("keydown", (event) => (isStepping = event.key.startsWith("Arrow")));
    this.#bar.addEventListener("pointerdown", () => (isStepping = false));
    this.#bar.addEventListener("change", ({ target: { name, value } }) => {
      // The other filters would hide some of a group's members.
      if (name === "copies" && value) this.replace({ copies: value }, !isStepping);
      else this.#set(name, value || undefined, !isStepping);
    });
    for (const button of this.#bar.querySelectorAll("button[data-title]")) {
      const column = button.name.startsWith(FilterBar.COLUMN) && button.name.slice(FilterBar.COLUMN.length);
      button.addEventListener("click", () =>
        picker.open({
          title: button.dataset.title,
          names: (text) => (column === false ? page.classes : store.values(column, text)),
          any: "Any",
          onChoice: (value) => this.#set(button.name, value),
        }),
      );
    }
    byId("reset").addEventListener("click", () => this.replace(this.#defaults));
  }

  // As `Filters` in gallery.py.
  get filters() {
    const isColumn = ([name]) => name.startsWith(FilterBar.COLUMN);
    const entries = [...this.#values];
    const columns = entries.filter(isColumn).map(([name, value]) => [name.slice(FilterBar.COLUMN.length), value]);
    return { ...Object.fromEntries(entries.filter((entry) => !isColumn(entry))), columns: Object.fromEntries(columns) };
  }

  replace(values, movesFocus = true) {
    this.#values = new Map(Object.entries(values));
    this.#changed(movesFocus);
  }

  #set(name, value, movesFocus = true) {
    if (value === undefined) this.#values.delete(name);
    else this.#values.set(name, value);
    if (name === "copies") this.#values.delete("group");
    if (name !== "decision") this.#values.delete("check");
    this.#changed(movesFocus);
  }

  #changed(movesFocus) {
    const token = new URLSearchParams(location.search).get("token");
    const address = new URLSearchParams([...(token ? [["token", token]] : []), ["filtered", ""], ...this.#values]);
    history.replaceState(null, "", `?${address}#review`);
    this.#show();
    this.#onChange(movesFocus);
  }

  #show() {
    for (const control of this.#bar.querySelectorAll("[name]")) {
      const value = this.#values.get(control.name);
      control.classList.toggle("set", value !== undefined);
      if (!control.dataset.title) control.value = value ?? "";
      else control.textContent = `${control.dataset.title}: ${isolated(value === "" ? "(blank)" : (value ?? "any"))}`;
    }
  }
}
