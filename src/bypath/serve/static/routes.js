// The routing view: what an answer saved, its tokens shaded by their routes, and the layers of one token.
"use strict";

let pickedToken = null;

// A token's level, from 0 to 1, is its depth if the model routes depth, or else the share of its experts that are new.
function tokenLevels({tokens, layers, plan}) {
  const routed = layers.filter(layer => layer.scores), moe = layers.filter(layer => layer.experts);
  const mean = values => values.reduce((sum, each) => sum + each, 0) / (values.length || 1);
  const percent = values => Math.round(100 * mean(values));
  let levels = tokens.map(() => 0);
  let legend = plan.length ? "Every token ran the same layers." : "No router chose layers or experts for these tokens.";
  if (routed.length) {
    levels = tokens.map((_, at) => mean(routed.map(layer => layer.ran[at])));
    legend = `A thicker line means more layers: these tokens ran ${percent(levels)}% of those that can be skipped.`;
  } else if (moe.length) {
    const areNew = ({experts}, at) => experts[at].map(expert => at > 0 && !experts[at - 1].includes(expert));
    levels = tokens.map((_, at) => mean(moe.flatMap(layer => areNew(layer, at))));
    legend = `A thicker line means that more of a token's experts differ from the token before: ${percent(levels.slice(1))}% on average.`;
  }
  return {levels, legend: legend + (plan.length ? ` The whole answer ran the plan of experts ${plan.join(", ")}.` : "")};
}

function drawRoutes(routing) {
  const routes = element("div", {className: "routes"}), {levels, legend} = tokenLevels(routing);
  add(routes, "p", "opening", routing.summary);
  add(routes, "p", "note", `${legend} Select a token to see its layers. The arrow keys move between tokens.`);
  routes.append(drawTokens(routing, levels));
  const terms = add(routes, "details", "terms");
  add(terms, "summary", "", "What the terms mean");
  const list = add(terms, "dl");
  for (const [term, meaning] of Object.entries(routing.terms)) {
    add(list, "dt", "", term);
    add(list, "dd", "", meaning);
  }
  return routes;
}

// All the tokens are one stop for Tab, which would otherwise take thousands of presses to pass them.
function drawTokens(routing, levels) {
  const line = element("div", {className: "tokens", role: "listbox", ariaLabel: "Tokens", ariaOrientation: "horizontal"});
  routing.tokens.forEach((text, at) => {
    if (!text) return;  // it is part of a character
    const token = element("span", {role: "option", tabIndex: line.firstChild ? -1 : 0}, text);
    if (/^\r?\n/.test(text)) token.className = "line-break";  // which would have no width to select
    token.style.setProperty("--level", levels[at]);
    token.onclick = () => pickToken(token, routing, at);
    line.append(token);
  });
  line.append(routing.rest);
  line.onkeydown = event => {
    const token = event.target, before = token.previousElementSibling ?? token, after = token.nextElementSibling ?? token;
    const ends = {Home: line.firstElementChild, End: line.lastElementChild};
    const next = {ArrowLeft: before, ArrowUp: before, ArrowRight: after, ArrowDown: after, Enter: token, " ": token, ...ends}[event.key];
    if (!next || event.altKey || event.metaKey) return;
    event.preventDefault();
    next.click();
    if (event.key === "Enter") $("layers").focus();
  };
  return line;
}

// The layers have a panel of their own below the log, so they are in view however long the answer is.
function pickToken(token, routing, at) {
  closeLayers();
  token.parentNode.querySelector("[tabindex='0']").tabIndex = -1;
  pickedToken = Object.assign(token, {tabIndex: 0, ariaSelected: true});
  const isRead = routing.layers.some(({experts, loaded}) => experts?.[at].some(expert => loaded[at].includes(expert)));
  $("token-name").textContent = `Token ${JSON.stringify(routing.tokens[at])}${isRead ? " (* read from disk)" : ""}`;
  $("layers").replaceChildren(...routing.layers.map(({ran, experts, loaded}, number) => {
    const chosen = experts?.[at].map(expert => loaded[at].includes(expert) ? `${expert}*` : expert);
    return element("li", {}, `layer ${number}: ${!ran[at] ? "skipped" : chosen ? `experts ${chosen.join(" ")}` : "ran"}`);
  }));
  $("token").hidden = false;
  setFollowing(false);
  token.focus({preventScroll: true});
  token.scrollIntoView({block: "nearest"});
}

function closeLayers() {
  if ($("token").contains(document.activeElement)) pickedToken.focus();
  if (pickedToken) pickedToken.ariaSelected = false;
  $("token").hidden = true;
}

function showRoutes() {
  document.body.classList.toggle("show-routes", $("routing").checked);
  closeLayers();
  follow();
  // The view opens with what was saved, and a long answer would push that out of sight.
  const opening = $("turns").querySelector(".turn:last-child .opening");
  if (isFollowing && $("routing").checked) opening?.scrollIntoView({block: "nearest"});
}

$("close").onclick = closeLayers;
$("routing").onchange = showRoutes;
