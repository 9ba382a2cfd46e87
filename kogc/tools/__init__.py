"""What the commands do beyond running a model: checking, explaining, timing and porting."""
