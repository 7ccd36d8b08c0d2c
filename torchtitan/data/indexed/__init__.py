"""Sources of plain tokens, of which any rank can read any sample by its index."""
