"""Choosing the questions whose answers help most, keeping the answers, and the page that asks them."""
