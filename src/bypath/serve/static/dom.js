// Helpers for building the page. Text enters it only as text nodes, so it can never become markup.
"use strict";

const $ = id => document.getElementById(id);

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(element(tag, {className, textContent: text}));
}

function addButton(parent, className, text, onclick) {
  return Object.assign(add(parent, "button", className, text), {type: "button", onclick});
}

function counted(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}

// Enter submits, unless it breaks a line or confirms the choice of an input method.
function isSubmit(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && event.keyCode !== 229;
}

// Makes `shown` like `wanted` with few changes, so that a selection, a focus or a scroll survives new text.
function patch(shown, wanted) {
  const olds = [...shown.childNodes], news = [...wanted.childNodes];
  news.forEach((node, at) => {
    const old = olds[at];
    if (!old) shown.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (old.nodeName !== "BUTTON") patch(old, node);  // a button may be saying "Copied"
  });
  for (const old of olds.slice(news.length)) old.remove();
}

function addCopyButton(parent, label, getText) {
  const button = addButton(parent, "quiet", "Copy", async () => {
    button.textContent = await copy(getText()) ? "Copied" : "Not copied";
    setTimeout(() => button.textContent = "Copy", 1500);
  });
  button.title = label;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that another machine serves over plain HTTP has no navigator.clipboard.
    const fill = event => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isCopied;
  }
}
