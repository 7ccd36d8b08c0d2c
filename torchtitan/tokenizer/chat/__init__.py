"""Chat templates: where they come from, how they are rendered, and which of their tokens the assistant wrote."""
