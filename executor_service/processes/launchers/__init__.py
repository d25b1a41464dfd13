"""Small programs that hand a script its values. They run in the script's own interpreter."""
