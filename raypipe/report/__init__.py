"""HTML reports, image overlays, charts and terminal output."""
