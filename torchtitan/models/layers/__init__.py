"""The modules that a decoder is made of, each built from its spec."""
