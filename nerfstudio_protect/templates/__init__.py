"""Jinja templates of the HTML reports."""
