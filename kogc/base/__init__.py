"""What every other package uses: errors, limits, reading and writing files, the cache, and facts about this machine."""
