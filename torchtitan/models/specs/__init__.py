"""A model's layers as data. Nothing here imports torch until a module is built."""
