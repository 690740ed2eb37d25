const all = (selector) => document.querySelectorAll(selector);

function reveal(except) {
  for (const listing of all("#panes .code")) {
    const first = listing.querySelector(".chosen");
    if (first && listing !== except) listing.scrollTop = first.offsetTop - listing.clientHeight / 4;
  }
}

function showTier(tier) {
  for (const button of all("button[data-tier]")) button.setAttribute("aria-pressed", button.dataset.tier === tier);
  for (const listing of all(".code[data-tier]")) listing.hidden = listing.dataset.tier !== tier;
}

function choose(row) {
  for (const each of all(".chosen")) each.classList.remove("chosen");
  for (const each of all(`[data-line="${row.dataset.line}"]`)) each.classList.add("chosen");
  reveal(row.parentElement);
  if (!row.closest("#panes")) document.getElementById("panes").scrollIntoView();
}

document.addEventListener("click", ({ target }) => {
  if (target.matches("button[data-tier]")) {
    showTier(target.dataset.tier);
    reveal();
  } else if (target.closest("[data-line]")) {
    choose(target.closest("[data-line]"));
  }
});

showTier("domain");
