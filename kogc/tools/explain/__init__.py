"""Where a token's time goes: counted from the schedule, and predicted by playing it."""
