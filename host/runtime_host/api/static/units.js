// Figures for people to read.

export const count = (value) => value.toLocaleString("en");

export const rounded = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });

export const percent = (share) => `${rounded(100 * share)}%`;

export const seconds = (value) => (value < 1 ? `${rounded(1000 * value)} ms` : `${rounded(value)} s`);

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log10(value || 1) / 3));
  return `${rounded(value / 1000 ** power)} ${["bytes", "kB", "MB", "GB", "TB"][power]}`;
}

/** 1:05, or 2:01:05. */
export function clock(total) {
  const [hours, minutes, rest] = [total / 3600, (total / 60) % 60, total % 60].map(Math.floor);
  const two = (value) => String(value).padStart(2, "0");
  return hours ? `${hours}:${two(minutes)}:${two(rest)}` : `${minutes}:${two(rest)}`;
}
