"""How each family of models lays out a reply: its thought, its text and its calls."""
