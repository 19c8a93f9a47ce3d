"""The test by random signs of whether a layer carries a target."""
