"""Collection from Gymnasium environments."""
