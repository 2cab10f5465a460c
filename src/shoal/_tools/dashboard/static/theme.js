// Light or dark: as the system has it, until the user switches.

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

export function setUpTheme(button) {
  function apply() {
    const theme = localStorage.getItem("theme") ?? (systemIsDark.matches ? "dark" : "light");
    document.documentElement.dataset.theme = theme;
    button.textContent = theme === "dark" ? "Light" : "Dark";
    dispatchEvent(new Event("resize")); // Canvases draw themselves again.
  }
  button.onclick = () => {
    localStorage.setItem("theme", button.textContent.toLowerCase());
    apply();
  };
  systemIsDark.onchange = apply;
  apply();
}
