"""How events get from a node to accounting, and what the executor reads back."""
