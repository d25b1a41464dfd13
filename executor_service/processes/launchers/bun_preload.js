// Runs before a script under bun, and gives it the values that were kept out of its source.
import { closeSync, readFileSync } from "node:fs";

const descriptor = Number(process.env.RUNTALLY_VALUES_FD);
delete process.env.RUNTALLY_VALUES_FD;
const { environment, values } = JSON.parse(readFileSync(descriptor, "utf8"));
closeSync(descriptor);

// These are too large for the environment of a child, so they are not listed in process.env.
Object.setPrototypeOf(
  process.env,
  Object.create(
    Object.getPrototypeOf(process.env),
    Object.fromEntries(
      Object.entries(environment).map(([name, value]) => [name, { value, writable: true }]),
    ),
  ),
);

const text = (index) => values[index][0];
globalThis.__runtally = {
  text,
  value: (index) => (values[index][1] ? JSON.parse(text(index)) : text(index)),
  pattern: (index) =>
    text(index).replace(/[\\^$.*+?()[\]{}|/-]/g, (sign) => `\\x${sign.charCodeAt(0).toString(16)}`),
};
