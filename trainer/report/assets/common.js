// What the other scripts share. They are joined into one module.

const page = JSON.parse(document.getElementById("page-data").textContent);
const byId = (id) => document.getElementById(id);
const number = (value) => Math.round(value).toLocaleString("en");
const images = (count) => `${number(count)} ${count === 1 ? "image" : "images"}`;
// Keeps a right-to-left name from reordering the sentence around it.
const isolated = (name) => `\u2068${name}\u2069`;

function percent(share) {
  if (share < 0.001 && share > 0) return "<0.1%";
  return share > 0.999 && share < 1 ? ">99.9%" : `${(100 * share).toFixed(1)}%`;
}

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

function outcome({ decision, given }) {
  if (!decision) return "undecided";
  return decision.label === null ? "dropped" : decision.label === given ? "kept" : "changed";
}

// The large view hides the page, so it has a place for messages too.
function say(text, isError = false) {
  for (const place of document.querySelectorAll(".message")) {
    place.textContent = text;
    place.classList.toggle("error", isError);
  }
}

// Actions run one after another, so keys typed ahead reach the image that they were meant for.
const actions = { last: Promise.resolve(), waiting: 0, failures: 0 };

function enqueue(action) {
  const failures = actions.failures;
  actions.waiting += 1;
  document.body.ariaBusy = "true";
  actions.last = actions.last
    .then(() => failures === actions.failures && action())
    .catch((error) => {
      actions.failures += 1; // what was typed ahead would now reach the wrong images
      say(error.message, true);
    })
    .finally(() => {
      actions.waiting -= 1;
      document.body.ariaBusy = String(actions.waiting > 0);
    });
}
