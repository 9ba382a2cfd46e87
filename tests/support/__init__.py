"""What tests share, and the scripts that they start or that make their cases."""
