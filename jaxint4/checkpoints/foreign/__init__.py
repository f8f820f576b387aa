"""Other tools' layouts. Each module has its reader beside its writer."""
