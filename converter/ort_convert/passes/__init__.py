"""The steps that rewrite a graph."""
