"""Where an engine's time goes, and how little it could be."""
