// Drawing the turns of a chat. A turn is a question and its answer; `newTurn` in answer.js lists its fields.
"use strict";

const turnViews = new WeakMap();

// `actions` has `retry(turn)` and `edit(turn, question)`.
function drawTurns(turns, actions) {
  const dropped = turns.at(-1)?.dropped, nodes = [];
  const divider = text => element("p", {className: "divider"}, text);
  turns.forEach((turn, at) => {
    if (at && at === dropped) nodes.push(divider("The context is full, so the model no longer sees the turns above."));
    if (at && turn.model && turn.model !== turns[at - 1].model) nodes.push(divider(`From here on, the model is ${turn.model}.`));
    if (!turnViews.has(turn)) turnViews.set(turn, new TurnView(turn, actions));
    nodes.push(turnViews.get(turn).node);
  });
  // Nodes that stay are not moved, which would lose their focus and have a screen reader read them again.
  for (const node of [...$("turns").children]) if (!nodes.includes(node)) node.remove();
  nodes.forEach((node, at) => {
    if ($("turns").children[at] !== node) $("turns").insertBefore(node, $("turns").children[at] ?? null);
  });
  follow();
}

class TurnView {
  constructor(turn, actions) {
    Object.assign(this, {turn, actions, node: element("article", {className: "turn"})});
    this.user = add(this.node, "div", "user");
    this.editButton = addButton(this.user, "quiet edit", "Edit", () => this.openEditor(turn.question));
    add(this.user, "div", "text plain", turn.question);
    this.assistant = add(this.node, "div", "assistant");
    const answer = add(this.assistant, "div", "answer");
    this.fold = add(answer, "details", "reasoning");
    this.summary = add(this.fold, "summary");
    this.reasoning = add(this.fold, "div", "markdown");
    this.text = add(answer, "div");
    this.foot = add(this.assistant, "div", "foot");
    this.note = add(this.foot, "p", "note");
    addCopyButton(this.foot, "Copy the answer", () => turn.content);
    addButton(this.foot, "quiet retry", "Retry", () => actions.retry(turn));
    this.drawn = {reasoning: "", content: "", isReasoning: false, routing: null};
    this.update();
  }

  update() {
    const {turn, drawn} = this, isReasoning = Boolean(turn.reasoning) && !turn.content;
    this.assistant.ariaBusy = !turn.ending;
    this.fold.hidden = !turn.reasoning;
    this.summary.textContent = isReasoning && !turn.ending ? "Reasoning…" : "Reasoning";
    // It opens and folds only at these changes, so that the reader's own choice holds in between.
    if (isReasoning !== drawn.isReasoning) this.fold.open = isReasoning;
    if (turn.reasoning !== drawn.reasoning) drawMarkdown(this.reasoning, turn.reasoning);
    this.text.className = turn.isChat ? "text markdown" : "text plain";
    if (turn.content !== drawn.content) {
      if (turn.isChat) drawMarkdown(this.text, turn.content);
      else patch(this.text, element("div", {}, turn.content));
    }
    if (turn.routing && !drawn.routing) this.foot.before(drawRoutes(turn.routing));
    this.note.textContent = noteOn(turn);
    this.drawn = {...turn, isReasoning};
  }

  openEditor(question) {
    const editor = element("div", {className: "editor"});
    const box = editor.appendChild(element("textarea", {value: question, ariaLabel: "Edited text"}));
    const close = () => {
      editor.replaceWith(this.user);
      this.editButton.focus();
    };
    const submit = () => {
      if (box.value.trim() && this.actions.edit(this.turn, box.value)) editor.replaceWith(this.user);
    };
    add(editor, "p", "note", "This replaces the message and everything after it.");
    addButton(editor, "primary", "Replace", submit);
    addButton(editor, "", "Cancel", close);
    editor.onkeydown = event => {
      if (event.key === "Escape" && !event.isComposing) close();
      else if (event.target === box && isSubmit(event)) submit();
      else return;
      event.preventDefault();
    };
    this.node.firstChild.replaceWith(editor);
    setFollowing(false);
    box.focus();
    editor.scrollIntoView({block: "nearest"});
  }
}

const ENDINGS = {
  stopped: ", stopped",
  interrupted: ", interrupted",
  limit: ", cut at the token limit",
  context: ", cut because the context is full",
  crowded: ", cut because the context is full. Retry drops old turns to make room",
};

function noteOn({tokens, speed, ending, dropped}) {
  const pace = speed ? `, ${speed.toFixed(1)} tokens a second` : "";
  const progress = tokens || ending ? `${counted(tokens, "token")}${pace}${ENDINGS[ending] ?? ""}.` : "Reading…";
  return progress + (dropped ? ` To fit the context, ${counted(dropped, "old turn")} ${dropped === 1 ? "was" : "were"} dropped.` : "");
}
