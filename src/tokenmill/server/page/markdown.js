// A model's Markdown as elements. Its HTML is shown as text, and its images as links, so a reply loads nothing.

import { Marked } from "./vendor/marked.js";
import DOMPurify from "./vendor/purify.js";
import { copyButton, element } from "./elements.js";

const ALLOWED = {
  ALLOWED_TAGS: "a blockquote br code del em h1 h2 h3 h4 h5 h6 hr li ol p pre strong table tbody td th thead tr ul".split(" "),
  ALLOWED_ATTR: ["align", "class", "href", "start", "title"],
  ALLOWED_URI_REGEXP: /^(https?:|mailto:)/i,
  ADD_URI_SAFE_ATTR: ["align", "start"],
  RETURN_DOM_FRAGMENT: true,
};

const marked = new Marked({
  breaks: true,
  tokenizer: { html: () => undefined, tag: () => undefined },
  renderer: {
    image(token) {
      return this.link({ ...token, tokens: [{ type: "text", raw: token.text, text: token.text || token.href }] });
    },
    checkbox: ({ checked }) => (checked ? "\u2611 " : "\u2610 "),
  },
});

export function renderMarkdown(text) {
  const fragment = DOMPurify.sanitize(marked.parse(text), ALLOWED);
  for (const link of fragment.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  }
  for (const block of fragment.querySelectorAll("pre")) {
    const language = block.firstElementChild?.className.replace("language-", "") ?? "";
    const caption = element("figcaption", {}, element("span", {}, language), copyButton(() => block.textContent));
    const figure = element("figure", {}, caption);
    block.replaceWith(figure);
    figure.append(Object.assign(block, { tabIndex: 0 }));
  }
  return fragment;
}
