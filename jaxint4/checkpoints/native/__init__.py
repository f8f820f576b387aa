"""jaxint4's own layout."""
