// Polls /admin/overview once a second and hands its parts to the panels.

import { askForKey, call, onKey, Refusal } from "./api.js";
import { showCharts } from "./charts.js";
import { byId, el, plural, show } from "./dom.js";
import { chosenModel, offerModels, onModel, showModels } from "./models.js";
import { showEvents, showGroups, showPrefixes, showRoutings } from "./panels.js";
import { startPlayground } from "./playground.js";
import { showUsage } from "./usage.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;

let cluster = null;
let refused = false; // polling rests until the user gives another key
let paused = false; // the routing panel
let scaleWasCutOff = false; // so its error says nothing once the server is back

async function refresh() {
  const model = chosenModel();
  let overview;
  try {
    const query = model === null ? "" : `?${new URLSearchParams({ model })}`;
    const response = await call(`admin/overview${query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    overview = await response.json();
  } catch (error) {
    return showFailure(error);
  }
  if (model !== chosenModel()) return; // another was picked meanwhile
  refused = false;
  document.body.className = "live";
  if (!byId("offline").hidden && scaleWasCutOff) byId("scale-error").hidden = true;
  byId("offline").hidden = true;
  askForKey(false);
  cluster = overview.cluster;
  const ready = decoding().filter((group) => group.state === "ready").length;
  setStatus(ready ? "ready" : "starting", `${plural(ready, "group")} ready`);
  show("model", cluster.model);
  showModels(cluster);
  offerModels(cluster.models.flatMap((each) => [each, ...each.adapters]).map(({ name }) => name));
  show("policy", `${cluster.routing_policy} policy, ${plural(overview.gateways, "gateway")}`);
  show("hints", overview.hints.map((hint) => el("p.notice", hint)));
  showScaling();
  showCharts(overview.history);
  showGroups(cluster.groups, wanted() - staying().length);
  if (!paused) showRoutings(overview.routings);
  showPrefixes(overview.prefixes);
  showEvents(overview.events);
  showUsage(overview.usage);
}

function showFailure(error) {
  refused = error instanceof Refusal && [401, 403].includes(error.status);
  byId("offline").hidden = refused;
  if (!refused) {
    document.body.classList.add("stale");
    return setStatus("lost", "unreachable");
  }
  document.body.className = "locked";
  setStatus("starting", "locked");
  askForKey(true); // where /admin is closed, the playground may still want the API key
  show("hints", error.status === 403 ? el("p.notice", error.message) : []);
}

function setStatus(kind, text) {
  byId("status").className = `pill ${kind}`;
  show("status", text);
}

const decoding = () => cluster.groups.filter((group) => group.role === "both");
const staying = () => decoding().filter((group) => group.state !== "draining");
const wanted = () => cluster.scaling.held ?? staying().length;

function scalingText({ held, min_replicas: least, max_replicas: most }) {
  const range = least === most ? `fixed at ${least}` : `autoscaling from ${least} to ${most}`;
  return held === null ? range : `held at ${held}`;
}

function showScaling() {
  const { scaling, prefill_scaling: prefill } = cluster;
  show("scaling", scalingText(scaling) + (prefill ? `; prefill ${scalingText(prefill)}` : ""));
  byId("scale-down").disabled = wanted() === 0;
  byId("scale-auto").disabled = scaling.held === null;
}

async function scale(replicas) {
  if (replicas === 0 && !confirm("Stop the last group? Requests will fail until you add one.")) return;
  try {
    await call("admin/scale", { body: { model: cluster.model, replicas } });
    byId("scale-error").hidden = true;
  } catch (error) {
    byId("scale-error").hidden = false;
    scaleWasCutOff = !(error instanceof Refusal) || error.status >= 500;
    show("scale-error", error instanceof Refusal ? error.message : "The server did not answer.");
  }
  await refresh();
}

async function poll() {
  try {
    if (!document.hidden && !refused) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

byId("scale-up").addEventListener("click", () => scale(wanted() + 1));
byId("scale-down").addEventListener("click", () => scale(wanted() - 1));
byId("scale-auto").addEventListener("click", () => scale(null));
byId("pause").addEventListener("click", ({ target }) => {
  paused = !paused;
  target.textContent = paused ? "Resume" : "Pause";
  target.classList.toggle("on", paused);
});
onKey(refresh);
onModel(refresh);
startPlayground();
poll();
