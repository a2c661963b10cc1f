// Brings the page up to date in place, so that scroll, focus, selection and opened stacks stay as they are.
function update(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (!old.attributes) return old.nodeValue === fresh.nodeValue || (old.nodeValue = fresh.nodeValue);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  // Children with an id are matched by it, and the others in order.
  const spare = [...old.childNodes];
  const pairs = [...fresh.childNodes].map((child) => {
    const index = spare.findIndex((each) => each.nodeName === child.nodeName && each.id === child.id);
    return [index < 0 ? null : spare.splice(index, 1)[0], child];
  });
  spare.forEach((each) => each.remove());
  pairs.forEach(([kept, child], index) => {
    if (kept) update(kept, child);
    if (old.childNodes[index] !== kept || !kept) old.insertBefore(kept || child, old.childNodes[index] || null);
  });
}

async function refresh() {
  let stale = true;
  try {
    const answer = await fetch(location.origin + location.pathname + location.search, { signal: AbortSignal.timeout(10000) });
    const page = new DOMParser().parseFromString(await answer.text(), "text/html");
    const focused = document.activeElement;
    for (const part of ["main", "nav", "title"]) update(document.querySelector(part), page.querySelector(part));
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    stale = false;
  } catch {}
  document.getElementById("stale").hidden = !stale;
  setTimeout(refresh, 5000);
}
if (!document.getElementById("missing")) setTimeout(refresh, 5000);
