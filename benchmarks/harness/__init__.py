"""Section discovery, timing, JSON results and the tables generated from them."""
