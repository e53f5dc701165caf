"""Rendering of arrays as overlays, contact sheets and charts."""
