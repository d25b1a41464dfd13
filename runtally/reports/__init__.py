"""What people and scripts read about runs and spending."""
