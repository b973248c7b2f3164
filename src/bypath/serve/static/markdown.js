// Markdown's blocks, as DOM nodes. The text may stop anywhere, since it is drawn while it streams.
"use strict";

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const MOST_NESTING = 12;  // of quotes and lists; anything deeper stays text
const MOST_COLUMNS = 64;

function drawMarkdown(box, text) {
  const wanted = element("div");
  addBlocks(wanted, text.split(/\r?\n/), 0);
  patch(box, wanted);
}

// Each kind of block has a function that draws it from `lines[at]` on, and returns the index of the line after it.
function addBlocks(parent, lines, depth) {
  for (let at = 0; at < lines.length;) {
    at = lines[at].trim() ? (blockAt(lines, at, depth) ?? addParagraph)(parent, lines, at, depth) : at + 1;
  }
}

function blockAt(lines, at, depth) {
  const line = lines[at];
  if (FENCE.test(line)) return addCode;
  if (HEADING.test(line)) return addHeading;
  if (RULE.test(line)) return addRule;
  if (depth < MOST_NESTING && QUOTE.test(line)) return addQuote;
  if (depth < MOST_NESTING && ITEM.test(line)) return addList;
  return startsTable(line, lines[at + 1] ?? "") ? addTable : null;
}

function firstLine(lines, from, test) {
  while (from < lines.length && !test(lines[from], from)) from += 1;
  return from;
}

const indentOf = line => line.match(/^ */)[0].length;
const unindented = (line, most) => line.slice(Math.min(most, indentOf(line)));

function addParagraph(parent, lines, at, depth) {
  const end = firstLine(lines, at + 1, (line, next) => !line.trim() || blockAt(lines, next, depth));
  addInline(add(parent, "p"), lines.slice(at, end).join("\n"));
  return end;
}

function addCode(parent, lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE);
  const closes = line => indentOf(line) < indent.length + 4 && line.trim().startsWith(fence) && /^(`+|~+)$/.test(line.trim());
  const end = firstLine(lines, at + 1, closes), block = add(parent, "div", "code"), bar = add(block, "div", "bar");
  add(bar, "span", "note", language);
  addCopyButton(bar, "Copy the code", () => block.querySelector("code").textContent);
  add(add(block, "pre"), "code", "", lines.slice(at + 1, end).map(line => unindented(line, indent.length)).join("\n"));
  return end + 1;
}

function addHeading(parent, lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  addInline(add(parent, `h${Math.min(6, marks.length + 1)}`), text);  // the page's own title is its h1
  return at + 1;
}

function addRule(parent, lines, at) {
  add(parent, "hr");
  return at + 1;
}

function addQuote(parent, lines, at, depth) {
  const end = firstLine(lines, at, line => !QUOTE.test(line));
  addBlocks(add(parent, "blockquote"), lines.slice(at, end).map(line => line.replace(QUOTE, "")), depth + 1);
  return end;
}

function addList(parent, lines, at, depth) {
  const isOrdered = line => line.match(ITEM)[2] !== undefined, ordered = isOrdered(lines[at]);
  const list = add(parent, ordered ? "ol" : "ul");
  while (at < lines.length && ITEM.test(lines[at]) && !RULE.test(lines[at]) && isOrdered(lines[at]) === ordered) {
    const [marker, indent, number] = lines[at].match(ITEM), item = add(list, "li");
    if (ordered) item.value = Number(number);  // the model's own, since its text may refer to it
    // Models indent by two under "1." too, so two spaces are enough to stay in an item.
    const end = firstLine(lines, at + 1, line => line.trim() && line[0] !== "\t" && indentOf(line) < indent.length + 2);
    const rest = lines.slice(at + 1, end).map(line => line[0] === "\t" ? line.slice(1) : unindented(line, marker.length));
    addBlocks(item, [lines[at].slice(marker.length), ...rest], depth + 1);
    at = end;
  }
  return at;
}

function cellsOf(line) {
  return line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map(cell => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(line, next) {
  if (!line.includes("|") || !next.includes("|")) return false;
  const rulers = cellsOf(next);
  return rulers.length <= MOST_COLUMNS && rulers.length === cellsOf(line).length && rulers.every(cell => /^:?-+:?$/.test(cell));
}

function addTable(parent, lines, at, depth) {
  const end = firstLine(lines, at + 2, (line, next) => !line.includes("|") || blockAt(lines, next, depth));
  const table = add(add(parent, "div", "table"), "table");
  const aligns = cellsOf(lines[at + 1]).map(ruler => !ruler.endsWith(":") ? "" : ruler.startsWith(":") ? "center" : "right");
  [lines[at], ...lines.slice(at + 2, end)].forEach((line, number) => {
    const row = add(table, "tr");
    cellsOf(line).forEach((cell, column) => addInline(add(row, number ? "td" : "th", aligns[column]), cell));
  });
  return end;
}
