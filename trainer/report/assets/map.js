// Naming the dots of the t-SNE map, and picking out one class.

function animateMap() {
  const map = document.querySelector("#map svg");
  if (!map) return;
  const select = document.querySelector("#map select");
  const caption = document.querySelector("#map .map-bar p");

  function pickOut(label) {
    select.value = label;
    for (const dot of map.children) dot.classList.toggle("faded", label !== "" && dot.dataset.class !== label);
  }

  select.addEventListener("change", () => pickOut(select.value));
  map.addEventListener("click", (event) => pickOut(event.target.dataset.class ?? ""));
  map.addEventListener("pointerover", (event) => {
    if (event.target !== map) caption.textContent = event.target.textContent;
  });
}

// The served page draws the map on request, because that takes seconds.
function offerMap(store) {
  byId("draw-map")?.addEventListener("click", async ({ target }) => {
    Object.assign(target, { disabled: true, textContent: "Drawing…" });
    try {
      byId("map").innerHTML = await store.map();
      animateMap();
    } catch (error) {
      target.replaceWith(error.message);
    }
  });
}

animateMap();
