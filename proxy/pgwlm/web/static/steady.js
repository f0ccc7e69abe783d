// Keeps the row under the pointer where it is, so that a click hits what it was aimed at.

let aimedAt = null;

document.addEventListener("pointermove", (event) => {
  aimedAt = event.pointerType === "mouse" ? event.target.closest("#picture tbody tr") : null;
});
for (const type of ["click", "wheel", "input"]) document.addEventListener(type, () => (aimedAt = null));
document.documentElement.addEventListener("pointerleave", () => (aimedAt = null));

// While the pointer is in a list, its rows keep their order. Those that go are marked, and new ones come last.
export function steadyRows(selector, before, now, keyOf) {
  if (!aimedAt?.closest(selector)) return now;
  const fresh = new Map(now.map((row) => [keyOf(row), row]));
  const known = new Set(before.map(keyOf));
  const kept = before.map((row) => fresh.get(keyOf(row)) ?? { ...row, gone: true });
  const room = Math.max(0, now.length - kept.length);
  return [...kept, ...now.filter((row) => !known.has(keyOf(row))).slice(0, room)];
}

// What is above the row may grow or shrink.
export function steadily(draw) {
  const top = aimedAt?.getBoundingClientRect().top;
  draw();
  if (aimedAt?.isConnected) scrollBy(0, aimedAt.getBoundingClientRect().top - top);
}
