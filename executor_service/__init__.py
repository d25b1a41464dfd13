"""Loads workflows, schedules nodes, drives providers, and owns run state and leases."""
