"""Statistics over runs, and the pages that show them."""
