"""One module for each page: it asks the services, and says which template shows the answer."""
