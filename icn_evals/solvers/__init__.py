"""The protocols, as plain async code. Importing one imports torch."""
