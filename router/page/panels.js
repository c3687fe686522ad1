// Draws /admin/overview: groups, routing decisions, hot prefixes and events.

import { bar, clock, count, duration, el, percent, plural, show, titled } from "./dom.js";

const empty = (text) => el("p.empty", text);

/** `coming` more have been asked for, and have no process yet. */
export function showGroups(groups, coming) {
  const cards = groups.map(groupCard);
  if (coming > 0) {
    cards.push(el("article.group",
      el("div.head", el("b", coming > 1 ? plural(coming, "new group") : "A new group"),
        el("span.pill.starting", "on its way")),
      empty("Waiting for Ray to place and start it…")));
  }
  show("groups", cards.length ? cards : empty("No group is running."));
}

function groupCard(group) {
  const silent = group.state === "ready" && !group.responsive;
  const state = el(`span.pill.${silent ? "lost" : group.state}`, silent ? "silent" : group.state);
  const head = el("div.head", el("b.id", group.id),
    group.role === "prefill" && el("span.aside.role", "prefill only"), state);
  if (group.refusal) return el("article.group", head, el("p.error", group.refusal));
  if (!group.engine) return el("article.group", head, empty(group.state === "asleep" ? "It holds no memory until /wake_up." : "Loading the model…"));

  const { blocks, counters, engine } = group;
  const reused = counters.device_hit_tokens + counters.host_hit_tokens
    + counters.disk_hit_tokens + counters.peer_hit_tokens;
  const figure = (value, label) => el("span", el("b", value), label);
  const key = (kind, amount, label) => el(`span.key.${kind}`, `${count(amount)} ${label}`);
  return el("article.group",
    head,
    el("div.figures",
      figure(count(group.running), "running"),
      figure(count(group.waiting), "waiting"),
      figure(group.rates.step_seconds ? duration(group.rates.step_seconds) : "–", "a step"),
      figure(reused ? percent(reused / (reused + counters.prefill_tokens)) : "–", "reused")),
    bar(blocks.total, ["leased", blocks.leased], ["device", blocks.cached]),
    titled(`Blocks of ${engine.block_size} tokens`, el("div.keys",
      key("leased", blocks.leased, "in use"),
      key("device", blocks.cached, "cached"),
      key("free", blocks.free, "free"),
      group.host_blocks > 0 && key("host", group.host_blocks, "on the host"),
      group.disk_blocks > 0 && key("disk", group.disk_blocks, "on disk"))),
    (counters.handover_tokens > 0 || group.incoming > 0) && handoverLine(group),
    engine.speculation && draftLine(engine.speculation, counters),
    titled(`${engine.device}, ${engine.dtype}, ${engine.kernels}`,
      el("ul.ranks", group.ranks.map(rankLine))));
}

function handoverLine({ incoming, counters }) {
  return titled(`${count(counters.early_handover_tokens)} tokens came while their prompts were being computed`,
    el("div.drafts.aside",
      `From prefill groups: ${plural(counters.handover_tokens, "token")}, ${count(incoming)} on the way`));
}

function draftLine(method, { drafts, draft_tokens: verified, accepted_draft_tokens: accepted }) {
  const gain = drafts
    ? `${percent(accepted / verified)} accepted, ${(accepted / drafts).toFixed(1)} tokens from each`
    : "none yet";
  return titled(`Speculative decoding: ${count(accepted)} of ${count(verified)} draft tokens accepted`,
    el("div.drafts.aside", `Drafts by ${method}: ${gain}`));
}

function rankPlace(rank) {
  const { pipeline_rank: stage, expert_parallel_rank: expert, layers } = rank;
  if (stage === null && expert === null) return false;
  const parts = [
    stage !== null && `stage ${stage}`,
    `tensor ${rank.tensor_parallel_rank}`,
    expert !== null && `expert ${expert}`,
    layers.length > 0 && `layers ${layers[0]}–${layers.at(-1)}`,
  ];
  return el("span.place", parts.filter(Boolean).join(", "));
}

function rankLine(view) {
  const { rank, node, pid, kv_heads: heads } = view;
  const held = heads.length > 1 ? `heads ${heads[0]}–${heads.at(-1)}` : `head ${heads[0]}`;
  return el("li",
    el("span", `rank ${rank}`),
    el("span", heads.length ? `KV ${held}` : "whole cache"),
    el("span.node", node),
    el("span", `pid ${pid}`),
    rankPlace(view));
}

export function showRoutings(routings) {
  if (!routings.length) return show("routings", empty("No request has been routed yet."));
  const labels = ["Group", "Held", "Load", "First token", "Cost"];
  const head = el("div.routing.labels",
    el("span", "Request"),
    el("div.candidate", labels.map((label) => el("span", label))),
    el("span", "What happened"));
  return show("routings", head, routings.map(routingRow));
}

function routingRow(routing) {
  const { cached_tokens: cached, first_token: firstToken, outcome } = routing;
  const [{ pull_from: source }] = routing.candidates;
  const note = [
    routing.resumed && "resumed",
    isTie(routing) && "tie",
    routing.decode_group && `decodes on ${routing.decode_group}`,
    source && `pull from ${source}`,
    outcome !== "done" && outcome,
  ].filter(Boolean);
  return el("div.routing",
    titled(`Request ${routing.request_id}`, el("div.pair",
      el("b", plural(routing.prompt_tokens, "token")),
      el("span", clock(routing.time)))),
    el("div", routing.candidates.map((candidate) => candidateLine(candidate, routing))),
    el("div.pair",
      cached !== null && el("b", `${count(cached)} reused, ${duration(firstToken)}`),
      el("span", note.join(", "))));
}

function isTie({ candidates, group }) {
  const { cost } = candidates.find((each) => each.group === group);
  return cost !== null && candidates.filter((each) => each.cost === cost).length > 1;
}

function candidateLine(candidate, routing) {
  const { match, expected, pull_from: source } = candidate;
  const coming = Math.max(0, expected - match.matched_len);
  const tiers = ["device", "host", "disk"].map((tier) => [tier, match[tier]]);
  const detail = [...tiers, ["being computed", coming]]
    .map(([where, tokens]) => `${where}: ${count(tokens)}`).join(", ");
  return el(candidate.group === routing.group ? "div.candidate.chosen" : "div.candidate",
    el("span.id", candidate.group),
    titled(detail, el("span.match",
      bar(routing.prompt_tokens, ...tiers, ["leased", coming]),
      el("span", count(match.matched_len + coming), source && "+"))),
    titled("Requests running and waiting there", el("span", count(candidate.requests))),
    titled("Predicted", el("span", `~${duration(candidate.first_token)}`)),
    titled("The policy's score; the least wins", el("span", score(candidate.cost))));
}

function score(cost) {
  if (cost === null) return "∞";
  return Math.abs(cost) < 100 ? cost.toFixed(2) : count(cost);
}

export function showPrefixes(prefixes) {
  show("prefixes", prefixes.length
    ? prefixes.map(prefixRow)
    : empty("Prefixes appear here once requests reuse them."));
}

function prefixRow({ id, tokens, hits, holders }) {
  const chips = Object.entries(holders).sort().map(([group, tier]) =>
    titled(`On ${tier}`, el(`span.key.${tier}.id`, group)));
  return el("div.prefix",
    titled(`Its hash starts with ${id}`, el("b", plural(tokens, "token"))),
    el("span", plural(hits, "hit")),
    el("span.keys", chips.length ? chips : "evicted"));
}

export function showEvents(events) {
  show("events", events.length
    ? events.map(({ time, kind, text }) =>
      el("div.event", el("span.aside", clock(time)), el(`span.key.${kind}`, text)))
    : empty("Nothing has happened yet."));
}
