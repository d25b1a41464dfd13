"""References, templates and conditions: parsed once at load, evaluated against a Step."""
