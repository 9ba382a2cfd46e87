"""`kogc init`: a checkpoint is compared with each shipped family, and the nearest becomes a spec to start from."""
