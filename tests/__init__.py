"""The tests, in folders named after the packages of kogc. docs/testing.md describes them."""
