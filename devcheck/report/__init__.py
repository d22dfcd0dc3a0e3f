"""Findings and saved runs to text, Markdown, HTML, JSON and JUnit."""
