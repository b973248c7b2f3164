// Markdown within a paragraph: code, links and emphasis. Whatever is not recognised stays as it was written.
"use strict";

// Each search ahead is bounded, so that a mark which never closes costs little.
const INLINE = new RegExp([
  /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]{1,2000}?)(?<!`)\k<ticks>(?!`)/,
  /\\\([^]{1,500}?\\\)|\\\[[^]{1,500}?\\\]|\$\$[^]{1,500}?\$\$/,  // TeX keeps its backslashes and stars
  /\\(?<escaped>[\\`*_~#|[\]<>!.+-])/,
  /(?<image>!?)\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
  /<(?<angled>https?:\/\/[^\s<>]{1,2000})>/,
  /(?<bare>https?:\/\/(?:[^\s<>()`"]|\([^\s<>()]{0,200}\)){1,2000})(?<![.,;:!?'*_\]])/,
  /(?<marks>\*+|_+|~+)/,
].map(part => part.source).join("|"), "g");
// Two underscores are no mark, since a model means `__init__` more often than bold.
const IS_MARK = /^(\*{1,3}|_|~~)$/;
const MOST_OPEN_MARKS = 16;

function addInline(parent, text, mayLink = true) {
  const open = [];  // the text nodes of marks that may still be closed
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const {code, escaped, image, label, target, angled, bare, marks} = match.groups;
    if (match.index > end) parent.append(text.slice(end, match.index));
    end = match.index + match[0].length;
    const address = mayLink && safeAddress(target ?? angled ?? bare);
    if (code) add(parent, "code", "", code.replace(/^ ([^]+) $/, "$1"));
    else if (address) addLink(parent, address, image ? `Image: ${label || target}` : label, target ?? angled ?? bare);
    else if (marks && IS_MARK.test(marks)) addMarks(parent, open, marks, text[match.index - 1] ?? " ", text[end] ?? " ");
    else parent.append(escaped ?? match[0]);
  }
  if (end < text.length) parent.append(text.slice(end));
}

function safeAddress(written) {
  return /^(https?:\/\/|mailto:)/i.test(written ?? "") && URL.canParse(written) ? written : null;
}

// An image is a link too, since loading it would tell another site about the chat.
function addLink(parent, href, label, written) {
  const link = parent.appendChild(element("a", {href, title: href, target: "_blank", rel: "noopener noreferrer"}));
  if (label) addInline(link, label, false);
  else link.append(written);
}

function addMarks(parent, open, marks, before, after) {
  // A lone mark inside a word belongs to it, as in snake_case or 2*3*4.
  const isInWord = character => marks.length === 1 && /[\p{L}\p{N}]/u.test(character);
  const isGap = character => /[\s\p{P}]/u.test(character);
  const mayOpen = /\S/.test(after) && !isInWord(before);
  const mayClose = /\S/.test(before) && !isInWord(after);
  const onlyOpens = isGap(before) && !isGap(after) && open.at(-1)?.data !== marks;
  while (mayClose && !onlyOpens && marks) {
    const at = open.findLastIndex(node => node.data[0] === marks[0]);
    if (at < 0) break;
    const opener = open[at], used = Math.min(2, opener.length, marks.length);
    const wrapper = element(marks[0] === "~" ? "del" : used === 2 ? "strong" : "em");
    while (opener.nextSibling) wrapper.append(opener.nextSibling);
    parent.append(wrapper);
    opener.deleteData(0, used);
    open.length = opener.length ? at + 1 : at;
    marks = marks.slice(used);
  }
  if (!marks) return;
  const node = parent.appendChild(new Text(marks));
  if (mayOpen && open.length < MOST_OPEN_MARKS) open.push(node);
}
