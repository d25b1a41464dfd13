"""Receives OpenTelemetry (OTLP), and turns the usage in it into events."""
