"""Results as tables, plots, JUnit XML and pages."""
