// Draws what each tenant has used.

import { bar, byId, count, el, percent, plural, show } from "./dom.js";

const work = ({ tokens }) => tokens.prompt - tokens.cached + tokens.output;

export function showUsage(usage) {
  byId("tenants-panel").hidden = !usage;
  if (!usage) return;
  const tenants = usage.tenants
    .filter((each) => each.name !== "default" || Object.keys(each.models).length)
    .sort((a, b) => work(b) - work(a));
  const total = tenants.reduce((sum, each) => sum + work(each), 0);
  show("tenants", tenants.map((tenant) => tenantRow(tenant, total)));
}

function tenantRow(tenant, total) {
  const { name, weight, requests, tokens } = tenant;
  const terms = [
    weight === null ? "removed" : `weight ${weight}`,
    tenant.requests_per_minute && `${plural(tenant.requests_per_minute, "request")} a minute`,
    tenant.tokens_per_minute && `${plural(tenant.tokens_per_minute, "token")} a minute`,
  ];
  const used = [
    `${count(requests.served)} served`,
    tokens.prompt && `${plural(tokens.prompt, "prompt token")}, ${percent(tokens.cached / tokens.prompt)} reused`,
    tokens.output && `${count(tokens.output)} output`,
    requests.limited && `${count(requests.limited)} over its limit`,
    requests.overloaded && `${count(requests.overloaded)} refused in overload`,
    requests.failed && `${count(requests.failed)} failed`,
  ];
  return el("div.tenant",
    el("b", name),
    el("span.aside", terms.filter(Boolean).join(" · ")),
    bar(total, ["leased", work(tenant)]),
    el("span.aside.used", used.filter(Boolean).join(" · ")));
}
