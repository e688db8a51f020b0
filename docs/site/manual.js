// The search takes a leading dash to mean "without this word", so it would never find an option such as --check.
document.querySelector(".md-search__input").addEventListener("input", ({ target }) => {
    const plain = target.value.replace(/(^|\s)-+/g, "$1");
    if (plain !== target.value) target.value = plain;
});
