# Your own prices; see docs/prices.md. Accounting reads a change without a restart.
models: {}
