// Making elements. Text reaches the page as text here, so it is never read as markup.

const $ = (id) => document.getElementById(id);

function append(parent, tag, className = "", text = "") {
  const element = Object.assign(document.createElement(tag), { textContent: text });
  if (className) element.className = className;
  return parent.appendChild(element);
}

function addButton(parent, text, onclick) {
  return Object.assign(append(parent, "button", "quiet", text), { type: "button", onclick });
}

// Browsers lend the newer clipboard only to HTTPS and localhost, and a server on a home network is neither.
function copyText(text) {
  document.addEventListener("copy", (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }, { once: true });
  return document.execCommand("copy");
}

function addCopyButton(parent, text) {
  const button = addButton(parent, "Copy", () => {
    if (copyText(text())) button.textContent = "Copied";
    setTimeout(() => button.textContent = "Copy", 1500);
  });
}
