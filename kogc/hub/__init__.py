"""A model's files, from a folder or from the Hugging Face hub."""
