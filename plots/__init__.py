"""Turns result rows into figures."""
