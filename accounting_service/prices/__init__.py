"""What a response costs: the operator's price file, else genai-prices."""
