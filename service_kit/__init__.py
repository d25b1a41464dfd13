"""What both servers need, once: serving, access, health, logging, databases and migrations."""
