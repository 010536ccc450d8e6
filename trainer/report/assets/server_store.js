// Cards and decisions from `winnow review`. file_store.js has the same methods.

class Store {
  static POLL_MILLISECONDS = 1000;
  #token = new URLSearchParams(location.search).get("token");

  #address(path, parameters = {}) {
    return `${path}?${new URLSearchParams({ ...parameters, token: this.#token })}`;
  }

  async #request(path, parameters, body) {
    let response;
    try {
      response = await fetch(this.#address(path, parameters), { method: body === undefined ? "GET" : "POST", body });
    } catch {
      // Handled below, as for a server that was started again with another token.
    }
    if (!response || response.status === 403) {
      throw new Error("Not connected, so nothing more is saved. Start winnow review again, and open its new address.");
    }
    if (response.ok) return response;
    const { error } = await response.json().catch(() => ({}));
    throw new Error(error ?? "That failed. The terminal of winnow review says why.");
  }

  async #ask(name, content, parameters) {
    return (await this.#request(`api/${name}`, parameters, JSON.stringify(content))).json();
  }

  find = (filters, after, limit) => this.#ask("find", { filters, after, limit });
  state = (rows) => this.#ask("state", { rows });
  examples = (name) => this.#ask("examples", undefined, { class: name });
  values = (column, text) => this.#ask("values", undefined, { column, text });
  step = (action) => this.#ask(action, {});
  decide = (labels, withdrawn) => this.#ask("decide", { labels: Object.fromEntries(labels), withdrawn });
  download = () => this.#ask("decisions");
  load = async (file) => (await this.#request("api/decisions", { name: file.name }, file)).json();
  picture = (row, size) => this.#address(`${size}/${row}`);
  watch = (onChange) => setInterval(onChange, Store.POLL_MILLISECONDS);

  // These two need the server.
  refit = () => this.#ask("refit", {});
  map = async () => (await this.#request("map")).text();
}
