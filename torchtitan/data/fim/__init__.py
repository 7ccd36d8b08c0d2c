"""Fill-in-the-middle (Bavarian et al. 2022): a share of the documents have their middle moved to their end."""
