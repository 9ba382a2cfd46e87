"""Specs and configs as files."""
