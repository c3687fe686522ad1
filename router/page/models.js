// Draws the models and their adapters, and keeps which model the other panels show.

import { byId, count, el, plural, show, titled } from "./dom.js";

const TONES = { ready: "ready", failed: "lost" };

let chosen = null; // until the user picks one, the server's first

export const chosenModel = () => chosen;

export function onModel(listener) {
  byId("models").addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (!button) return;
    chosen = button.value;
    listener();
  });
}

export function showModels({ model: shown, models }) {
  byId("models").hidden = models.length < 2;
  const focused = byId("models").contains(document.activeElement) && document.activeElement.value;
  show("models", models.map((model) => modelButton(model, model.name === shown)));
  [...byId("models").children].find((button) => button.value === focused)?.focus();

  const { adapters = [] } = models.find((model) => model.name === shown) ?? {};
  byId("adapters-panel").hidden = !adapters.length;
  show("adapter-count", plural(adapters.length, "adapter"));
  show("adapters", adapters.map(adapterRow));
}

function modelButton({ name, state, groups, adapters }, pressed) {
  const facts = [plural(groups.length, "group")];
  if (adapters.length) facts.push(plural(adapters.length, "adapter"));
  const button = el("button.model",
    el("b", name),
    el(`span.pill.${TONES[state] ?? "starting"}`, state),
    el("span.aside", facts.join(", ")));
  button.value = name;
  button.setAttribute("aria-pressed", pressed);
  return button;
}

function adapterRow({ name, digest, rank, source, groups }) {
  return el("div.adapter",
    titled(`From ${source}`, el("b", name)),
    el("span.aside", `rank ${count(rank)}, version ${digest.slice(0, 8)}`),
    el("span.keys", groups.length ? groups.map((id) => el("span.key.device.id", id)) : "in no slot"));
}

/** Keeps the playground's choice as long as the server has it. */
export function offerModels(names) {
  const select = byId("chat-model");
  const before = select.value;
  show("chat-model", names.map((name) => new Option(name, name)));
  if (names.includes(before)) select.value = before;
  select.hidden = names.length < 2;
}
