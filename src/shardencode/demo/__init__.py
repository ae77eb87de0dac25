"""The photographs and the stand-in models of `shardencode demo`."""
