"""Checks a schedule on every compile. It imports nothing from the scheduler, so they share no mistake."""
